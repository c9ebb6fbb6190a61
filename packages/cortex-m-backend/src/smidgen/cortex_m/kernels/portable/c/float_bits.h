/* Floats as bits. Tests on bits need no FPU, and no compiler flag changes them. */
#ifndef SMIDGEN_FLOAT_BITS_H
#define SMIDGEN_FLOAT_BITS_H

#include <stdint.h>

#define FLOAT_SIGN 0x80000000u
#define FLOAT_INFINITY 0x7F800000u
#define FLOAT_NAN 0x7FC00000u

typedef union SMIDGEN_MAY_ALIAS {
    float real;
    uint32_t bits;
} float_word;

static inline uint32_t float_bits(float x)
{
    const float_word word = {.real = x};
    return word.bits;
}

static inline float float_of_bits(uint32_t bits)
{
    const float_word word = {.bits = bits};
    return word.real;
}

/* The bits without the sign, which order as the magnitudes do. NaN lies above infinity. */
static inline uint32_t magnitude_bits(float x)
{
    return float_bits(x) & ~FLOAT_SIGN;
}

static inline int float_is_nan(float x)
{
    return magnitude_bits(x) > FLOAT_INFINITY;
}

static inline int has_minus_sign(float x)
{
    return (float_bits(x) & FLOAT_SIGN) != 0;
}

/* `magnitude`, which is not negative, with the sign of `x`. */
static inline float with_sign_of(float x, float magnitude)
{
    return float_of_bits(float_bits(magnitude) | (float_bits(x) & FLOAT_SIGN));
}

/* An integer that orders as `x` does. NaN is the largest, as in PyTorch. */
static inline int32_t float_order(float x)
{
    const int32_t size = (int32_t)magnitude_bits(x);
    if (float_is_nan(x)) {
        return INT32_MAX;
    }
    return has_minus_sign(x) ? -size : size;
}

/* `x` as it is, which the compiler can neither fuse nor regroup with what follows. */
static inline float as_rounded(float x)
{
    const volatile float stored = x;
    return stored;
}

/* A sum in parts of 64 terms, so that a long one does not lose its late terms. */
typedef struct {
    float total, part;
    int32_t terms;
} float_sum;

static inline void add_term(float_sum *sum, float term)
{
    sum->part += term;
    if ((++sum->terms & 63) == 0) {
        sum->total += sum->part;
        sum->part = 0.0f;
    }
}

static inline float total_of(const float_sum *sum)
{
    return sum->terms < 64 ? sum->part : sum->total + sum->part;
}

#endif
