/* Max and average pools, and the index of the largest value. */
#include <stdint.h>

#include "codes.h"
#include "fixed_point.h"
#include "window.h"

typedef struct {
    window_plan window;
    rescale_factor factor; /* of an average */
    code_format input, output;
} pool_params;

static void max_pool(const pool_params *p, const void *input, void *output)
{
    const window_plan *window = &p->window;
    const code_format format = p->input;
    const int32_t across = window->columns.dilation * window->depth;
    const int32_t down = window->rows.dilation * window->columns.extent * window->depth;
    int32_t written = 0;
    for (window_place place = {0}; locate_window(window, &place); place.column++) {
        for (int32_t channel = 0; channel < window->depth; channel++) {
            int32_t largest = format.low;
            for (int32_t row = 0; row < place.rows.count; row++) {
                int32_t at = place.start + channel + row * down;
                for (int32_t left = place.columns.count; left > 0; left--, at += across) {
                    const int32_t code = load_code(input, at, format);
                    largest = code > largest ? code : largest;
                }
            }
            store_code(output, written++, largest, format);
        }
    }
}

static void average_pool(const pool_params *p, const void *input, void *output)
{
    const window_plan *window = &p->window;
    const code_format format = p->input;
    const int32_t across = window->depth, down = window->columns.extent * window->depth;
    int32_t written = 0;
    for (window_place place = {0}; locate_window(window, &place); place.column++) {
        for (int32_t channel = 0; channel < window->depth; channel++) {
            int32_t sum = -format.zero_point * place.rows.count * place.columns.count;
            for (int32_t row = 0; row < place.rows.count; row++) {
                int32_t at = place.start + channel + row * down;
                for (int32_t left = place.columns.count; left > 0; left--, at += across) {
                    sum += load_code(input, at, format);
                }
            }
            store_centered(output, written++, rescale_word(sum, p->factor), p->output);
        }
    }
}

typedef struct {
    int32_t outer, extent, inner; /* the input's shape, with the searched axis in the middle */
    code_format input;
} arg_max_params;

static void arg_max(const arg_max_params *p, const void *input, void *output)
{
    int32_t *indices = output;
    for (int32_t outer = 0; outer < p->outer; outer++) {
        for (int32_t inner = 0; inner < p->inner; inner++) {
            const int32_t start = outer * p->extent * p->inner + inner;
            int32_t largest = INT32_MIN, found = 0;
            for (int32_t i = 0; i < p->extent; i++) {
                const int32_t code = load_code(input, start + i * p->inner, p->input);
                if (code > largest) {
                    largest = code;
                    found = i;
                }
            }
            *indices++ = found;
        }
    }
}
