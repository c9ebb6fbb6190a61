/* Float softmax, log-softmax and normalization over rows. */
#include <stddef.h>
#include <stdint.h>

#include "float_math.h"
#include "walk.h"

/* Element i takes part unless there is a mask and keep[i * step] is 0. */
static inline int takes_part(const float *keep, int32_t step, int32_t i)
{
    return !keep || magnitude_bits(keep[i * step]) != 0;
}

/* The index of the largest element that takes part, or -1. */
static inline int32_t find_largest(const float *x, int32_t length, const float *keep, int32_t step)
{
    int32_t found = -1, highest_order = INT32_MIN;
    for (int32_t i = 0; i < length; i++) {
        const int32_t order = float_order(x[i]);
        if (order > highest_order && takes_part(keep, step, i)) {
            highest_order = order;
            found = i;
        }
    }
    return found;
}

typedef struct {
    walk_plan walk; /* through the input and the mask */
} float_softmax_params;

static void float_masked_softmax(
    const float_softmax_params *p, const void *input, const void *mask, void *output, void *scratch)
{
    const int32_t length = p->walk.length, step = p->walk.steps[1];
    walk_state row = first_row(&p->walk, scratch);
    do {
        const float *x = (const float *)input + row.offsets[0];
        const float *keep = mask ? (const float *)mask + row.offsets[1] : NULL;
        float *y = (float *)output + row.offsets[0];
        const int32_t found = find_largest(x, length, keep, step);
        const float largest = found < 0 ? 0.0f : x[found];
        float_sum sum = {0.0f, 0.0f, 0};
        for (int32_t i = 0; i < length; i++) {
            y[i] = takes_part(keep, step, i) ? float_exp(x[i] - largest) : 0.0f;
            add_term(&sum, y[i]);
        }
        const float factor = found < 0 ? 0.0f : 1.0f / total_of(&sum);
        for (int32_t i = 0; i < length; i++) {
            y[i] *= factor;
        }
    } while (next_row(&p->walk, &row));
}

static void float_softmax(
    const float_softmax_params *p, const void *input, void *output, void *scratch)
{
    float_masked_softmax(p, input, NULL, output, scratch);
}

typedef struct {
    int32_t rows, length;
    int32_t center; /* a normalization subtracts the mean */
    float epsilon;
} float_rows_params;

static void float_log_softmax(const float_rows_params *p, const void *input, void *output)
{
    const int32_t length = p->length;
    const float *x = input;
    float *y = output;
    for (int32_t left = p->rows; left > 0; left--, x += length, y += length) {
        const float largest = x[find_largest(x, length, NULL, 0)];
        float_sum sum = {0.0f, 0.0f, 0};
        for (int32_t i = 0; i < length; i++) {
            add_term(&sum, float_exp(x[i] - largest));
        }
        const float logarithm = float_log(total_of(&sum));
        for (int32_t i = 0; i < length; i++) {
            y[i] = as_rounded(x[i] - largest) - logarithm;
        }
    }
}

static void float_normalize(const float_rows_params *p, const void *input, void *output)
{
    const int32_t length = p->length;
    const float *x = input;
    float *y = output;
    for (int32_t left = p->rows; left > 0; left--, x += length, y += length) {
        float_sum sum = {0.0f, 0.0f, 0}, squares = sum;
        for (int32_t i = 0; p->center && i < length; i++) {
            add_term(&sum, x[i]);
        }
        const float mean = total_of(&sum) / (float)length;
        for (int32_t i = 0; i < length; i++) {
            y[i] = x[i] - mean;
            add_term(&squares, y[i] * y[i]);
        }
        const float factor = 1.0f / float_sqrt(total_of(&squares) / (float)length + p->epsilon);
        for (int32_t i = 0; i < length; i++) {
            y[i] *= factor;
        }
    }
}
