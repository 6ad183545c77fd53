// A qemu plugin that ends the guest at a vector load or store of a misaligned element. qemu allows those, and boards
// such as the SpacemiT X60 fault.
#include <inttypes.h>
#include <qemu-plugin.h>
#include <stdio.h>
#include <unistd.h>

enum { OP_FLOAT_MEMORY = 0x07, FAULT_STATUS = 135 };  // What a shell reports for SIGBUS.

QEMU_PLUGIN_EXPORT int qemu_plugin_version = QEMU_PLUGIN_VERSION;

static int log_file;  // Our own copy of stderr, which the guest may redirect.

static void accessed(unsigned cpu, qemu_plugin_meminfo_t info, uint64_t address, void* data) {
  const unsigned bytes = 1u << qemu_plugin_mem_size_shift(info);
  if (address % bytes == 0) return;
  dprintf(log_file, "misaligned vector element of %u bytes at 0x%" PRIx64 "\n", bytes, address);
  _exit(FAULT_STATUS);
}

static void translated(qemu_plugin_id_t id, struct qemu_plugin_tb* translation) {
  for (size_t i = 0; i < qemu_plugin_tb_n_insns(translation); i++) {
    struct qemu_plugin_insn* instruction = qemu_plugin_tb_get_insn(translation, i);
    uint32_t word = 0;
    qemu_plugin_insn_data(instruction, &word, sizeof word);
    // Vector loads and stores share the scalar float ones' opcodes. Widths above 4 are elements of 16 bits and more.
    if ((word & 0x5f) == OP_FLOAT_MEMORY && (word >> 12 & 7) > 4) {
      qemu_plugin_register_vcpu_mem_cb(instruction, accessed, QEMU_PLUGIN_CB_NO_REGS, QEMU_PLUGIN_MEM_RW, NULL);
    }
  }
}

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id, const qemu_info_t* info, int argc, char** argv) {
  log_file = dup(STDERR_FILENO);
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  return 0;
}
