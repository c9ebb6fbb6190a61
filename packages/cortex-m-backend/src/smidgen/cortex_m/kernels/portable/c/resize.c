/* Bilinear resizing of an NHWC tensor. */
#include <stdint.h>

#include "codes.h"
#include "fixed_point.h"

typedef struct {
    int32_t size;        /* of the output */
    int32_t unit;        /* what two weights sum to */
    const int32_t *taps; /* per output: the offsets of its two inputs, and the second's weight */
} resize_axis;

typedef struct {
    int32_t batch, image, depth; /* image and depth count input elements */
    resize_axis rows, columns;
    rescale_factor factor;
    code_format input, output;
} resize_params;

static inline int32_t blend_columns(
    const resize_params *p, const void *input, int32_t line, const int32_t *column)
{
    return load_centered(input, line + column[0], p->input) * (p->columns.unit - column[2])
        + load_centered(input, line + column[1], p->input) * column[2];
}

static void resize_bilinear(const resize_params *p, const void *input, void *output)
{
    int32_t written = 0;
    for (int32_t start = 0; start < p->batch * p->image; start += p->image) {
        for (int32_t y = 0; y < p->rows.size; y++) {
            const int32_t *row = p->rows.taps + 3 * y;
            for (int32_t x = 0; x < p->columns.size; x++) {
                const int32_t *column = p->columns.taps + 3 * x;
                for (int32_t at = start; at < start + p->depth; at++) {
                    const int32_t upper = blend_columns(p, input, at + row[0], column);
                    const int32_t lower = blend_columns(p, input, at + row[1], column);
                    const int32_t sum = upper * (p->rows.unit - row[2]) + lower * row[2];
                    store_centered(output, written++, rescale_word(sum, p->factor), p->output);
                }
            }
        }
    }
}
