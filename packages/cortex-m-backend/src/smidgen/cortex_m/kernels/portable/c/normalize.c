/* The statistics of LayerNorm, GroupNorm and RMSNorm, as smidgen.ir.ops.normalize defines them. */
#include <stdint.h>

#include "codes.h"
#include "fixed_point.h"

typedef struct {
    int32_t rows, length;
    int32_t center;
    rescale_factor spread, mean, factor;
    int32_t square_shift;
    int32_t epsilon;
    const int16_t *inverse_roots;
    code_format input, output;
} normalize_params;

static inline int32_t spread_code(const normalize_params *p, const void *input, int32_t at)
{
    return rescale_short(load_centered(input, at, p->input), p->spread);
}

static void normalize_rows(const normalize_params *p, const void *input, void *output)
{
    for (int32_t start = 0; start < p->rows * p->length; start += p->length) {
        const int32_t end = start + p->length;
        int32_t mean = 0, energy = p->epsilon;
        if (p->center) {
            int32_t sum = 0;
            for (int32_t at = start; at < end; at++) {
                sum += load_centered(input, at, p->input);
            }
            mean = rescale_word(sum, p->mean);
        }
        for (int32_t at = start; at < end; at++) {
            const int32_t deviation = spread_code(p, input, at) - mean;
            energy += round_shift(deviation * deviation, p->square_shift);
        }
        const int32_t half_shift = (leading_zeros(energy) - 1) >> 1;
        const int32_t inverse =
            interpolate(p->inverse_roots, ((energy << (2 * half_shift)) >> 15) - 32768);
        for (int32_t at = start; at < end; at++) {
            const int32_t deviation = spread_code(p, input, at) - mean;
            const int32_t normalized = round_shift(deviation * inverse, 15 - half_shift);
            store_centered(output, at, rescale_word(normalized, p->factor), p->output);
        }
    }
}
