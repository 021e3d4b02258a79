/* What the fuzz targets share. A target states what must hold with assert(). */
#pragma once

#include "common/auth/keyring.h"
#include "common/loop/loop.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Counts the messages of inputs that came too late: their link had been refused or closed. */
extern unsigned fuzz_unheard_count;

/* What is left of an input. */
struct input {
	const uint8_t *data;
	size_t size;
};

/* These give less, or zero, at the end of the input. */
struct input input_take(struct input *input, size_t size);
uint8_t input_byte(struct input *input);
/* Two bytes of length, little-endian, and then that many. */
struct input input_chunk(struct input *input);

/* A terminated copy, to free. */
char *input_text(struct input input);

/* A loop with a clock of its own and no blocking pool, so that a run can be repeated. */
struct loop *fuzz_loop(void);
void fuzz_loop_settle(void);
void fuzz_loop_wait(uint64_t duration);

/* One key, the same every time. */
const struct keyring *fuzz_keyring(void);

/* Sends the input to a socket in pieces, turning the loop and dropping what comes back. */
void fuzz_pour(int fd, struct input input, size_t piece_bytes);
