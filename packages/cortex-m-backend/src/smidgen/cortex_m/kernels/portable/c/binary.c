/* Elementwise ops on two tensors, whose unit axes broadcast. */
#include <stdint.h>

#include "codes.h"
#include "fixed_point.h"
#include "walk.h"

typedef struct {
    walk_plan walk;
    int32_t multipliers[2];
    int32_t shift;
    code_format a, b, output;
} add_params;

static void add_tensors(
    const add_params *p, const void *a, const void *b, void *output, void *scratch)
{
    const add_params k = *p; /* a copy, which no store to the output can change */
    walk_state row = first_row(&k.walk, scratch);
    int32_t written = 0;
    do {
        int32_t a_at = row.offsets[0], b_at = row.offsets[1];
        for (const int32_t end = written + k.walk.length; written < end; written++) {
            const int32_t sum = load_centered(a, a_at, k.a) * k.multipliers[0]
                + load_centered(b, b_at, k.b) * k.multipliers[1];
            store_centered(output, written, round_shift(sum, k.shift), k.output);
            a_at += k.walk.steps[0];
            b_at += k.walk.steps[1];
        }
    } while (next_row(&k.walk, &row));
}

typedef struct {
    walk_plan walk;
    rescale_factor factor;
    code_format a, b, output;
} multiply_params;

static void multiply_tensors(
    const multiply_params *p, const void *a, const void *b, void *output, void *scratch)
{
    const multiply_params k = *p;
    walk_state row = first_row(&k.walk, scratch);
    int32_t written = 0;
    do {
        int32_t a_at = row.offsets[0], b_at = row.offsets[1];
        for (const int32_t end = written + k.walk.length; written < end; written++) {
            const int32_t product = load_centered(a, a_at, k.a) * load_centered(b, b_at, k.b);
            store_centered(output, written, rescale_word(product, k.factor), k.output);
            a_at += k.walk.steps[0];
            b_at += k.walk.steps[1];
        }
    } while (next_row(&k.walk, &row));
}

typedef struct {
    walk_plan walk;
    int32_t largest; /* the maximum rather than the minimum */
    code_format format;
} extremum_params;

static void pick_extremum(
    const extremum_params *p, const void *a, const void *b, void *output, void *scratch)
{
    const extremum_params k = *p;
    walk_state row = first_row(&k.walk, scratch);
    int32_t written = 0;
    do {
        int32_t a_at = row.offsets[0], b_at = row.offsets[1];
        for (const int32_t end = written + k.walk.length; written < end; written++) {
            const int32_t x = load_code(a, a_at, k.format), y = load_code(b, b_at, k.format);
            store_code(output, written, (x > y) == k.largest ? x : y, k.format);
            a_at += k.walk.steps[0];
            b_at += k.walk.steps[1];
        }
    } while (next_row(&k.walk, &row));
}
