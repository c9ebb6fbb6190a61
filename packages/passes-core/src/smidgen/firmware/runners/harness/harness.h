/* The harness runs a model on "inputs.bin", which holds a count and then that many samples, and
 * writes records to "records.bin".
 * harness.c is the part that a PC and a QEMU board share; host.c and qemu.c supply the rest. */
#ifndef SMIDGEN_HARNESS_H
#define SMIDGEN_HARNESS_H

#include <stddef.h>
#include <stdint.h>

/* A record is a kind, three words and the size of the data that follow. records.py reads them. */
enum record_kind {
    RECORD_OUTPUT,  /* data: an output buffer */
    RECORD_SAMPLE,  /* ends a sample: ticks, hundredths of a second, ticks of an empty call */
    RECORD_LAYER,   /* index, ticks; data: the layer's result, if asked for */
    RECORD_STATUS,  /* the status of a run that failed */
    RECORD_FAULT,   /* pc, lr, CFSR */
    RECORD_MESSAGE, /* data: what went wrong */
    RECORD_END      /* stack bytes */
};

typedef void (*harness_function)(void);

struct harness_timing {
    uint32_t ticks, hundredths, empty_ticks;
};

int harness_main(void);
void harness_record(enum record_kind kind, uint32_t a, uint32_t b, uint32_t c, const void *data,
                    size_t bytes);
/* Ends the run. The message completes the sentence "the model failed: ...". */
void harness_fail(const char *message);

void platform_read(void *data, size_t bytes);
void platform_write(const void *data, size_t bytes);
void platform_exit(void);
uint8_t *platform_memory(size_t bytes);
uint32_t platform_ticks(void);
uint32_t platform_stack_used(void);
int platform_call(harness_function run, void *arena, struct harness_timing *timing);

#endif
