/* Float pools and bilinear resizing. */
#include <stdint.h>

#include "float_bits.h"
#include "resize_axis.h"
#include "window.h"

typedef struct {
    window_plan window;
    float factor; /* 1 / the divisor of an average */
} float_pool_params;

static void float_max_pool(const float_pool_params *p, const void *input, void *output)
{
    const window_plan *window = &p->window;
    const int32_t across = window->columns.dilation * window->depth;
    const int32_t down = window->rows.dilation * window->columns.extent * window->depth;
    const float *x = input;
    float *to = output;
    for (window_place place = {0}; locate_window(window, &place); place.column++) {
        for (int32_t channel = 0; channel < window->depth; channel++) {
            uint32_t largest = FLOAT_SIGN | FLOAT_INFINITY;
            int32_t highest_order = INT32_MIN;
            for (int32_t row = 0; row < place.rows.count; row++) {
                int32_t at = place.start + channel + row * down;
                for (int32_t left = place.columns.count; left > 0; left--, at += across) {
                    const int32_t order = float_order(x[at]);
                    if (order > highest_order) {
                        highest_order = order;
                        largest = float_bits(x[at]);
                    }
                }
            }
            *to++ = float_of_bits(largest);
        }
    }
}

static void float_average_pool(const float_pool_params *p, const void *input, void *output)
{
    const window_plan *window = &p->window;
    const int32_t across = window->depth, down = window->columns.extent * window->depth;
    const float *x = input;
    float *to = output;
    for (window_place place = {0}; locate_window(window, &place); place.column++) {
        for (int32_t channel = 0; channel < window->depth; channel++) {
            float_sum sum = {0.0f, 0.0f, 0};
            for (int32_t row = 0; row < place.rows.count; row++) {
                int32_t at = place.start + channel + row * down;
                for (int32_t left = place.columns.count; left > 0; left--, at += across) {
                    add_term(&sum, x[at]);
                }
            }
            *to++ = total_of(&sum) * p->factor;
        }
    }
}

typedef struct {
    int32_t batch, image, depth; /* image and depth count input elements */
    resize_axis rows, columns;
    float factor; /* 1 / the product of the two units */
} float_resize_params;

static void float_resize(const float_resize_params *p, const void *input, void *output)
{
    const float *image = input;
    float *to = output;
    for (int32_t left = p->batch; left > 0; left--, image += p->image) {
        for (int32_t y = 0; y < p->rows.size; y++) {
            const int32_t *row = p->rows.taps + 3 * y;
            const float *upper = image + row[0], *lower = image + row[1];
            const float up = (float)(p->rows.unit - row[2]) * p->factor;
            const float down = (float)row[2] * p->factor;
            for (int32_t x = 0; x < p->columns.size; x++) {
                const int32_t *column = p->columns.taps + 3 * x;
                const float west = (float)(p->columns.unit - column[2]), east = (float)column[2];
                const float weights[] = {up * west, up * east, down * west, down * east};
                for (int32_t i = 0; i < p->depth; i++) {
                    *to++ = upper[column[0] + i] * weights[0] + upper[column[1] + i] * weights[1]
                        + lower[column[0] + i] * weights[2] + lower[column[1] + i] * weights[3];
                }
            }
        }
    }
}
