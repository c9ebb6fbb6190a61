/* For layers that run row by row: those that reduce all rows to one result, and padding. */
#include <stdint.h>
#include <string.h>

#include "codes.h"
#include "fixed_point.h"

/* Repeats an element of up to four bytes, which `pattern` holds as often as it fits. */
static void fill_bytes(void *output, int32_t count, uint32_t pattern)
{
    uint8_t *bytes = output;
    if (pattern == (pattern << 8 | pattern >> 24)) {
        memset(bytes, (int)(pattern & 0xFF), (size_t)count);
        return;
    }
    for (int32_t at = 0; at < count; at++) {
        bytes[at] = (uint8_t)(pattern >> 8 * (at & 3));
    }
}

/* The input arrives in bands, one with each call. The last call writes the output. */
typedef struct {
    int32_t total; /* the input's elements */
    int32_t band;  /* those of one call; the last band may reach past the end */
    int32_t channels;
    const int8_t *weights;   /* of a linear layer: [channel][element] */
    const int32_t *bias;     /* with the input's zero point; a pool has one for all channels */
    const int16_t *rescales; /* a multiplier and a shift for each bias */
    code_format input, output;
} accumulating_params;

/* It starts as zeros. */
typedef struct {
    int32_t seen;
    int32_t sums[];
} accumulating_state;

static inline int32_t next_band(const accumulating_params *p, accumulating_state *state)
{
    const int32_t left = p->total - state->seen, count = left < p->band ? left : p->band;
    state->seen += count;
    return count;
}

static void finish_sums(const accumulating_params *p, const accumulating_state *state, void *output)
{
    for (int32_t channel = 0; state->seen == p->total && channel < p->channels; channel++) {
        const int32_t own = p->weights ? channel : 0;
        const rescale_factor factor = {p->rescales[2 * own], p->rescales[2 * own + 1]};
        const uint32_t sum = (uint32_t)state->sums[channel] + (uint32_t)p->bias[own];
        store_centered(output, channel, rescale_word((int32_t)sum, factor), p->output);
    }
}

static void accumulate_average(
    const accumulating_params *p, const void *input, const void *kept, void *output)
{
    accumulating_state *state = (accumulating_state *)(uintptr_t)kept;
    const int32_t count = next_band(p, state), channels = p->channels;
    for (int32_t channel = 0; channel < channels; channel++) {
        int32_t sum = state->sums[channel], at = count - channels;
        if (p->input.wide) {
            const int16_t *codes = (const int16_t *)input + channel;
            do sum += codes[at]; while ((at -= channels) >= 0);
        } else {
            const int8_t *codes = (const int8_t *)input + channel;
            do sum += codes[at]; while ((at -= channels) >= 0);
        }
        state->sums[channel] = sum;
    }
    finish_sums(p, state, output);
}

static void accumulate_maximum(
    const accumulating_params *p, const void *input, const void *kept, void *output)
{
    accumulating_state *state = (accumulating_state *)(uintptr_t)kept;
    const code_format format = p->input;
    const int32_t count = next_band(p, state), channels = p->channels;
    for (int32_t channel = 0; channel < channels; channel++) {
        int32_t largest = format.low + state->sums[channel];
        for (int32_t at = channel; at < count; at += channels) {
            const int32_t code = load_code(input, at, format);
            largest = code > largest ? code : largest;
        }
        state->sums[channel] = largest - format.low;
        if (state->seen == p->total) {
            store_code(output, channel, largest, format);
        }
    }
}

static void accumulate_linear(
    const accumulating_params *p, const void *input, const void *kept, void *output)
{
    accumulating_state *state = (accumulating_state *)(uintptr_t)kept;
    const int8_t *codes = input, *weights = p->weights + state->seen;
    const int32_t count = next_band(p, state);
    for (int32_t channel = 0; channel < p->channels; channel++) {
        const int8_t *own = weights + channel * p->total;
        uint32_t sum = (uint32_t)state->sums[channel]; /* it fits once the bias is added */
        for (int32_t at = count - 1; at >= 0; at--) {
            sum += (uint32_t)(codes[at] * own[at]);
        }
        state->sums[channel] = (int32_t)sum;
    }
    finish_sums(p, state, output);
}
