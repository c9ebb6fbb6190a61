/* Products of two computed matrices. */
#include <stdint.h>

#include "codes.h"
#include "fixed_point.h"

typedef struct {
    int32_t batch, rows, depth, columns; /* [batch][rows][depth] times [batch][depth][columns] */
    rescale_factor factor;
    code_format a, b, output;
} matmul_params;

static inline int32_t matmul_element_int8(const matmul_params *p, const int8_t *a, const int8_t *b)
{
    const int32_t a_zero = p->a.zero_point, b_zero = p->b.zero_point, columns = p->columns;
    int32_t sum = 0, at = 0;
    for (const int8_t *end = a + p->depth; a != end; at += columns) {
        sum += (*a++ - a_zero) * (b[at] - b_zero);
    }
    return rescale_word(sum, p->factor);
}

static inline int32_t matmul_element_int16(
    const matmul_params *p, const int16_t *a, const int16_t *b)
{
    const int32_t columns = p->columns;
    int64_t sum = 0;
    int32_t at = 0;
    for (const int16_t *end = a + p->depth; a != end; at += columns) {
        sum += (int32_t)*a++ * b[at];
    }
    return rescale_long(sum, p->factor);
}

static void multiply_matrices(const matmul_params *p, const void *a, const void *b, void *output)
{
    int32_t written = 0, a_at = 0;
    for (int32_t matrix = 0; matrix < p->batch; matrix++) {
        const int32_t b_start = matrix * p->depth * p->columns;
        for (int32_t row = 0; row < p->rows; row++, a_at += p->depth) {
            for (int32_t b_at = b_start; b_at < b_start + p->columns; b_at++) {
                const int32_t y = p->a.wide
                    ? matmul_element_int16(p, (const int16_t *)a + a_at, (const int16_t *)b + b_at)
                    : matmul_element_int8(p, (const int8_t *)a + a_at, (const int8_t *)b + b_at);
                store_centered(output, written++, y, p->output);
            }
        }
    }
}
