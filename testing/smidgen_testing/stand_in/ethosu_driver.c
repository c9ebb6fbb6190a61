/* A stand-in for the Ethos-U core driver. It executes no command stream: it checks what it is
 * given against Vela's own output, and answers with the TOSA reference model's results. */
#include "ethosu_driver.h"

#include <string.h>

#include "harness.h"

struct tensor {
    size_t offset, bytes;
    const uint8_t *data; /* for each sample in turn */
};

struct stream {
    const uint8_t *commands, *weights;
    size_t command_bytes, weight_bytes, scratch_bytes, fast_bytes;
    const struct tensor *inputs, *outputs; /* each ends with one that has no bytes */
};

#include "streams.h"

#define REQUIRE(condition, complaint) \
    if (!(condition)) harness_fail("the driver " complaint)

struct ethosu_driver {
    int reserved;
    size_t runs[STREAMS];
};

static struct ethosu_driver only;

struct ethosu_driver *ethosu_reserve_driver(void)
{
    REQUIRE(!only.reserved, "was not released");
    only.reserved = 1;
#if defined(NO_NPU) || defined(ETHOSU_MULTI_VARIANT)
    return NULL;
#else
    return &only;
#endif
}

void ethosu_release_driver(struct ethosu_driver *drv)
{
    REQUIRE(drv == &only && only.reserved, "was released without being reserved");
    only.reserved = 0;
}

static int holds_inputs(const struct stream *stream, const uint8_t *scratch, size_t sample)
{
    for (const struct tensor *x = stream->inputs; x->bytes; x++) {
        if (memcmp(scratch + x->offset, x->data + sample * x->bytes, x->bytes)) return 0;
    }
    return 1;
}

int ethosu_invoke_v3(struct ethosu_driver *drv, const void *commands, const int command_bytes,
                     uint64_t *const bases, const size_t *sizes, const int regions, void *user_arg)
{
#ifdef ETHOSU_MULTI_VARIANT
    REQUIRE(drv == NULL, "picks the NPU by itself");
#else
    REQUIRE(drv == &only && only.reserved, "was used without being reserved");
#endif
    REQUIRE(regions == 3 && user_arg == NULL, "expects three regions");
    REQUIRE(!memcmp(commands, "COP1", 4) && command_bytes % 4 == 0, "got no command stream");
    REQUIRE((uintptr_t)commands % 32 == 0, "got a command stream that is not aligned");
    for (int i = 0; i < 3; i++) REQUIRE(bases[i] && bases[i] % 32 == 0, "got a misaligned base");
    const uint8_t *weights = (const uint8_t *)(uintptr_t)bases[0];
    uint8_t *scratch = (uint8_t *)(uintptr_t)bases[1], *fast = (uint8_t *)(uintptr_t)bases[2];
    REQUIRE(!sizes[2] || fast >= scratch + sizes[1], "got scratch regions that overlap");

    /* Two partitions may have the same commands and weights, so the inputs decide too. */
    int known = 0;
    for (int i = 0; i < STREAMS; i++) {
        const struct stream *stream = &streams[i];
        if ((size_t)command_bytes != stream->command_bytes || sizes[0] != stream->weight_bytes ||
            memcmp(commands, stream->commands, stream->command_bytes) ||
            memcmp(weights, stream->weights, stream->weight_bytes)) {
            continue;
        }
        known = 1;
        REQUIRE(sizes[1] == stream->scratch_bytes, "got the wrong size of scratch");
        REQUIRE(sizes[2] == stream->fast_bytes, "got the wrong size of fast scratch");
        const size_t sample = only.runs[i] % SAMPLES;
        if (!holds_inputs(stream, scratch, sample)) continue;

        only.runs[i]++;
        memset(scratch, 0x6B, sizes[1]); /* an NPU may overwrite all of both */
        memset(fast, 0x3C, sizes[2]);
        bases[2] = 0; /* as a driver with fast memory of its own writes to it */
        for (const struct tensor *y = stream->outputs; y->bytes; y++) {
            memcpy(scratch + y->offset, y->data + sample * y->bytes, y->bytes);
        }
#ifdef FAILING_NPU
        return -1;
#else
        return 0;
#endif
    }
    REQUIRE(known, "got commands or weights that are not Vela's");
    harness_fail("the driver got wrong inputs");
    return -1;
}
