/* The indices of the largest or the smallest values along an axis. */
#include <stdint.h>

#include "float_bits.h"

typedef struct {
    int32_t outer, extent, inner; /* the input's shape, with the searched axis in the middle */
    int32_t count;
    int32_t inversion; /* -1 for the smallest values, or else 0 */
} top_k_params;

/* Gives an integer that orders as element `at` does. */
typedef struct {
    int32_t (*of)(const void *input, int32_t at);
} element_order;

/* Each element that beats the last of the best so far is inserted among them. */
static inline void rank_line(
    const top_k_params *p, element_order order, const void *input, int32_t start, int32_t *best)
{
    const int32_t step = p->inner, count = p->count, inversion = p->inversion;
    int32_t to_beat = 0;
    for (int32_t i = 0, extent = p->extent; i < extent; i++) {
        const int32_t merit = order.of(input, start + i * step) ^ inversion;
        if (i >= count && merit <= to_beat) {
            continue;
        }
        const int32_t last = (i < count ? i : count - 1) * step;
        int32_t at = last;
        while (at > 0 && merit > (order.of(input, start + best[at - step] * step) ^ inversion)) {
            best[at] = best[at - step];
            at -= step;
        }
        best[at] = i;
        to_beat = order.of(input, start + best[last] * step) ^ inversion;
    }
}

static inline void rank_lines(
    const top_k_params *p, element_order order, const void *input, int32_t *best)
{
    for (int32_t outer = 0; outer < p->outer; outer++, best += p->count * p->inner) {
        for (int32_t inner = 0; inner < p->inner; inner++) {
            rank_line(p, order, input, outer * p->extent * p->inner + inner, best + inner);
        }
    }
}

static inline int32_t order_of_int8(const void *input, int32_t at)
{
    return ((const int8_t *)input)[at];
}

static void top_k_int8(const top_k_params *p, const void *input, void *output)
{
    const element_order order = {order_of_int8};
    rank_lines(p, order, input, output);
}

static inline int32_t order_of_int16(const void *input, int32_t at)
{
    return ((const int16_t *)input)[at];
}

static void top_k_int16(const top_k_params *p, const void *input, void *output)
{
    const element_order order = {order_of_int16};
    rank_lines(p, order, input, output);
}

static inline int32_t order_of_int32(const void *input, int32_t at)
{
    return ((const int32_t *)input)[at];
}

static void top_k_int32(const top_k_params *p, const void *input, void *output)
{
    const element_order order = {order_of_int32};
    rank_lines(p, order, input, output);
}

static inline int32_t order_of_float(const void *input, int32_t at)
{
    return float_order(((const float *)input)[at]);
}

static void top_k_float(const top_k_params *p, const void *input, void *output)
{
    const element_order order = {order_of_float};
    rank_lines(p, order, input, output);
}
