/* Bilinear resizing of an NHWC tensor. */
#include <stdint.h>

#include "codes.h"
#include "fixed_point.h"
#include "resize_axis.h"

typedef struct {
    int32_t batch, image, depth; /* image and depth count input elements */
    resize_axis rows, columns;
    rescale_factor factor;
    code_format input, output;
} resize_params;

/* One output pixel, from the four input pixels that start at `corners`. */
static inline void blend_pixels(const resize_params *p, const void *input, const int32_t *corners,
    const int32_t *weights, void *output, int32_t start)
{
    const code_format from = p->input, to = p->output;
    const rescale_factor factor = p->factor;
    const int32_t offset = from.zero_point * p->rows.unit * p->columns.unit;
    for (int32_t i = 0, depth = p->depth; i < depth; i++) {
        const int32_t sum = load_code(input, corners[0] + i, from) * weights[0]
            + load_code(input, corners[1] + i, from) * weights[1]
            + load_code(input, corners[2] + i, from) * weights[2]
            + load_code(input, corners[3] + i, from) * weights[3];
        store_centered(output, start + i, rescale_word(sum - offset, factor), to);
    }
}

static void resize_bilinear(const resize_params *p, const void *input, void *output)
{
    int32_t written = 0;
    for (int32_t start = 0; start < p->batch * p->image; start += p->image) {
        for (int32_t y = 0; y < p->rows.size; y++) {
            const int32_t *row = p->rows.taps + 3 * y;
            const int32_t upper = start + row[0], lower = start + row[1];
            const int32_t up = p->rows.unit - row[2], down = row[2];
            for (int32_t x = 0; x < p->columns.size; x++, written += p->depth) {
                const int32_t *column = p->columns.taps + 3 * x;
                const int32_t left = p->columns.unit - column[2], right = column[2];
                const int32_t corners[] = {
                    upper + column[0], upper + column[1], lower + column[0], lower + column[1]};
                const int32_t weights[] = {up * left, up * right, down * left, down * right};
                blend_pixels(p, input, corners, weights, output, written);
            }
        }
    }
}
