// A qemu plugin that counts riscv64 instructions. Each isatty(MARKER) in the guest prints and resets the counts.
#include <qemu-plugin.h>
#include <stdio.h>

enum { MARKER = 1000000, SYS_IOCTL = 29, OP_VECTOR = 0x57, OP_FLOAT_MEMORY = 0x07, FIELD_BITS = 16 };

QEMU_PLUGIN_EXPORT int qemu_plugin_version = QEMU_PLUGIN_VERSION;

static __thread unsigned long instructions, vector, vector_memory;

// A block's three counts travel in the callback's pointer, a field each.
static void ran(unsigned cpu, void* counts) {
  size_t fields = (size_t)counts, mask = (1 << FIELD_BITS) - 1;
  instructions += fields & mask;
  vector += fields >> FIELD_BITS & mask;
  vector_memory += fields >> 2 * FIELD_BITS;
}

static void translated(qemu_plugin_id_t id, struct qemu_plugin_tb* block) {
  size_t count = qemu_plugin_tb_n_insns(block), fields = count;
  for (size_t i = 0; i < count; i++) {
    uint32_t word = 0;
    qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, i), &word, sizeof word);
    // Vector loads and stores share the scalar float ones' opcodes, in the widths that those leave free.
    size_t width = word >> 12 & 7, is_memory = (word & 0x5f) == OP_FLOAT_MEMORY && (width == 0 || width > 4);
    size_t is_vector = is_memory || (word & 0x7f) == OP_VECTOR;
    fields += is_vector << FIELD_BITS | is_memory << 2 * FIELD_BITS;
  }
  qemu_plugin_register_vcpu_tb_exec_cb(block, ran, QEMU_PLUGIN_CB_NO_REGS, (void*)fields);
}

static void called(qemu_plugin_id_t id, unsigned cpu, int64_t number, uint64_t a0, uint64_t a1, uint64_t a2,
                   uint64_t a3, uint64_t a4, uint64_t a5, uint64_t a6, uint64_t a7) {
  if (number != SYS_IOCTL || a0 != MARKER) return;
  fprintf(stderr, "count: insns=%lu vector=%lu vector_mem=%lu\n", instructions, vector, vector_memory);
  instructions = vector = vector_memory = 0;
}

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id, const qemu_info_t* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_vcpu_syscall_cb(id, called);
  return 0;
}
