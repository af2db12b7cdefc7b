// The llvm.amdgcn.* intrinsics, with dots turned into underscores. They are linked into each
// kernel as bitcode, so they inline. To support another one, define it here or in arithmetic.h.
#include <string.h>

#include "arithmetic.h"
#include "thread.h"

#define SELF (hipsim_running.thread)

void hipsim_reach(uint32_t position) { SELF->position = position; }

void hipsim_end_iteration(uint32_t position) {
  if (position > SELF->loop_end) SELF->loop_end = position;
}

uint32_t amdgcn_workitem_id_x(void) { return SELF->id[0]; }
uint32_t amdgcn_workitem_id_y(void) { return SELF->id[1]; }
uint32_t amdgcn_workitem_id_z(void) { return SELF->id[2]; }
uint32_t amdgcn_workgroup_id_x(void) { return hipsim_running.block_id[0]; }
uint32_t amdgcn_workgroup_id_y(void) { return hipsim_running.block_id[1]; }
uint32_t amdgcn_workgroup_id_z(void) { return hipsim_running.block_id[2]; }
uint32_t amdgcn_wavefrontsize(void) { return hipsim_running.wave_size; }
void* amdgcn_implicitarg_ptr(void) { return &hipsim_running.implicit; }

static uint64_t lower_lanes(void) { return (1ull << SELF->lane) - 1; }

uint32_t amdgcn_mbcnt_lo(uint32_t mask, uint32_t base) {
  return base + __builtin_popcount(mask & (uint32_t)lower_lanes());
}

uint32_t amdgcn_mbcnt_hi(uint32_t mask, uint32_t base) {
  return base + __builtin_popcount(mask & (uint32_t)(lower_lanes() >> 32));
}

void amdgcn_s_barrier(void) { hipsim_wait(WAIT_BLOCK_BARRIER); }
void amdgcn_sched_barrier(uint32_t mask) {}  // It only guides the scheduler.
void amdgcn_wave_barrier(void) { hipsim_wait(WAIT_WAVE_BARRIER); }

uint32_t amdgcn_ds_bpermute(uint32_t byte_address, uint32_t value) {
  Thread* self = SELF;
  self->source_lane = byte_address / 4 & (hipsim_running.wave_size - 1);
  self->value = value;
  hipsim_wait(WAIT_PERMUTE);
  return self->value;
}

typedef uint16_t Bitsx4 __attribute__((vector_size(8)));
typedef uint16_t Bitsx8 __attribute__((vector_size(16)));
typedef uint16_t Bitsx16 __attribute__((vector_size(32)));
typedef float Floatx4 __attribute__((vector_size(16)));
typedef float Floatx8 __attribute__((vector_size(32)));

enum { BFLOAT16, FLOAT16 };

#define MULTIPLY_ACCUMULATE(type, wait)  \
  Thread* self = SELF;                   \
  memcpy(self->a, &a, sizeof a);         \
  memcpy(self->b, &b, sizeof b);         \
  memcpy(self->c, &c, sizeof c);         \
  self->holds_float16 = type == FLOAT16; \
  hipsim_wait(wait);                     \
  memcpy(&c, self->c, sizeof c);         \
  return c

// C passes an 8-byte vector as a double, in the register in which the IR's caller puts it.
Floatx4 amdgcn_mfma_f32_16x16x16bf16_1k(Bitsx4 a, Bitsx4 b, Floatx4 c, int cbsz, int abid,
                                        int blgp) {
  MULTIPLY_ACCUMULATE(BFLOAT16, cbsz || abid || blgp ? WAIT_MFMA_WITH_MODIFIERS : WAIT_MFMA);
}

Floatx4 amdgcn_mfma_f32_16x16x16f16(Bitsx4 a, Bitsx4 b, Floatx4 c, int cbsz, int abid, int blgp) {
  MULTIPLY_ACCUMULATE(FLOAT16, cbsz || abid || blgp ? WAIT_MFMA_WITH_MODIFIERS : WAIT_MFMA);
}

Floatx8 amdgcn_wmma_f32_16x16x16_bf16_v8f32_v16i16(Bitsx16 a, Bitsx16 b, Floatx8 c) {
  MULTIPLY_ACCUMULATE(BFLOAT16, WAIT_WMMA_GFX11);
}

Floatx8 amdgcn_wmma_f32_16x16x16_f16_v8f32_v16f16(Bitsx16 a, Bitsx16 b, Floatx8 c) {
  MULTIPLY_ACCUMULATE(FLOAT16, WAIT_WMMA_GFX11);
}

Floatx8 amdgcn_wmma_f32_16x16x16_bf16_v8f32_v8i16(Bitsx8 a, Bitsx8 b, Floatx8 c) {
  MULTIPLY_ACCUMULATE(BFLOAT16, WAIT_WMMA_GFX12);
}

Floatx8 amdgcn_wmma_f32_16x16x16_f16_v8f32_v8f16(Bitsx8 a, Bitsx8 b, Floatx8 c) {
  MULTIPLY_ACCUMULATE(FLOAT16, WAIT_WMMA_GFX12);
}
