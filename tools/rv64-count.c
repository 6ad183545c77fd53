// A qemu plugin that counts riscv64 instructions, for one thread. Each isatty(MARKER) in the guest prints and resets:
//
//   block: ADDRESS RUNS VSETVLI CODE   for each block that ran often, with the vsetvli in force on entry, all in hex
//   count: INSTRUCTIONS VECTOR
#include <inttypes.h>
#include <qemu-plugin.h>
#include <stdio.h>
#include <stdlib.h>

enum { MARKER = 1000000, SYS_IOCTL = 29, OP_VECTOR = 0x57, OP_FLOAT_MEMORY = 0x07, CONFIGURE = 7, OFTEN = 2000 };

QEMU_PLUGIN_EXPORT int qemu_plugin_version = QEMU_PLUGIN_VERSION;

typedef struct Block {
  struct Block* next;
  uint64_t address, runs, instructions, vector, bytes;
  uint32_t entered_with, leaves_with;
  uint8_t code[];
} Block;

static Block* blocks;
static uint32_t in_force;

static void ran(unsigned cpu, void* data) {
  Block* block = data;
  block->runs++;
  block->entered_with = in_force;
  if (block->leaves_with) in_force = block->leaves_with;
}

static void translated(qemu_plugin_id_t id, struct qemu_plugin_tb* translation) {
  const size_t count = qemu_plugin_tb_n_insns(translation);
  Block* block = calloc(1, sizeof(Block) + 4 * count);
  *block = (Block){blocks, qemu_plugin_tb_vaddr(translation), 0, count};
  for (size_t i = 0; i < count; i++) {
    const struct qemu_plugin_insn* instruction = qemu_plugin_tb_get_insn(translation, i);
    uint32_t word = 0;
    qemu_plugin_insn_data(instruction, &word, sizeof word);
    block->bytes += qemu_plugin_insn_data(instruction, block->code + block->bytes, sizeof word);
    // Vector loads and stores share the scalar float ones' opcodes, in the widths that those leave free.
    const uint32_t width = word >> 12 & 7, computes = (word & 0x7f) == OP_VECTOR;
    block->vector += computes || ((word & 0x5f) == OP_FLOAT_MEMORY && (width == 0 || width > 4));
    if (computes && width == CONFIGURE) block->leaves_with = word;
  }
  blocks = block;
  qemu_plugin_register_vcpu_tb_exec_cb(translation, ran, QEMU_PLUGIN_CB_NO_REGS, block);
}

static void called(qemu_plugin_id_t id, unsigned cpu, int64_t number, uint64_t a0, uint64_t a1, uint64_t a2,
                   uint64_t a3, uint64_t a4, uint64_t a5, uint64_t a6, uint64_t a7) {
  if (number != SYS_IOCTL || a0 != MARKER) return;
  uint64_t instructions = 0, vector = 0;
  for (const Block* block = blocks; block; block = block->next) {
    instructions += block->runs * block->instructions;
    vector += block->runs * block->vector;
  }
  for (Block* block = blocks; block; block->runs = 0, block = block->next) {
    if (block->runs * block->instructions * OFTEN <= instructions) continue;
    fprintf(stderr, "block: %" PRIx64 " %" PRIx64 " %x ", block->address, block->runs, block->entered_with);
    for (uint64_t i = 0; i < block->bytes; i++) fprintf(stderr, "%02x", block->code[i]);
    fputc('\n', stderr);
  }
  fprintf(stderr, "count: %" PRIu64 " %" PRIu64 "\n", instructions, vector);
}

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id, const qemu_info_t* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_vcpu_syscall_cb(id, called);
  return 0;
}
