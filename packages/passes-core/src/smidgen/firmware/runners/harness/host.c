/* The harness on a PC. It measures nothing. */
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <malloc.h>
#endif

#include "harness.h"
#include "harness_model.h"

static FILE *inputs, *records;
static void *memory;

void platform_read(void *data, size_t bytes)
{
    if (fread(data, 1, bytes, inputs) != bytes) harness_fail("its inputs could not be read");
}

void platform_write(const void *data, size_t bytes)
{
    if (fwrite(data, 1, bytes, records) != bytes || fflush(records) != 0) {
        perror("records.bin");
        exit(1);
    }
}

void platform_exit(void) { exit(0); }

uint8_t *platform_memory(size_t bytes)
{
#ifdef _WIN32
    memory = _aligned_malloc(bytes, 64);
#else
    if (posix_memalign(&memory, 64, bytes) != 0) memory = NULL;
#endif
    if (!memory) harness_fail("there is no memory for its arena");
    return memory;
}

uint32_t platform_ticks(void) { return 0; }

uint32_t platform_stack_used(void) { return 0; }

int platform_call(harness_function run, void *arena, struct harness_timing *timing)
{
    timing->ticks = timing->hundredths = timing->empty_ticks = 0;
#if MODEL__FALLIBLE || defined(MODEL__RUN_TRACED)
    return ((int (*)(void *))run)(arena);
#else
    ((void (*)(void *))run)(arena);
    return 0;
#endif
}

int main(void)
{
    inputs = fopen("inputs.bin", "rb");
    records = fopen("records.bin", "wb");
    if (!inputs || !records) {
        perror("inputs.bin or records.bin");
        return 1;
    }
    return harness_main();
}
