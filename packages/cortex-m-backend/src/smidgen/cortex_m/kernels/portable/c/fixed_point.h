/* The integer arithmetic of smidgen.ir.fixed_point.
 *
 * A right shift of a negative number is taken to be arithmetic, as it is in every Arm compiler.
 */
#ifndef SMIDGEN_FIXED_POINT_H
#define SMIDGEN_FIXED_POINT_H

#include <stdint.h>

/* Multiplication by multiplier / 2^shift. The multiplier has 15 bits. */
typedef struct {
    int16_t multiplier;
    int16_t shift;
} rescale_factor;

/* value / 2^shift, with halves going up. */
static inline int32_t round_shift(int32_t value, int32_t shift)
{
    if (shift == 0) {
        return value;
    }
    return ((value >> (shift > 32 ? 31 : shift - 1)) + 1) >> 1;
}

/* Rescales up to 48 bits. Results past 2^30, which any output saturates, are cut off there. */
static inline int32_t rescale_long(int64_t value, rescale_factor factor)
{
    const int32_t limit = INT32_C(1) << 30;
    const int64_t result = (((value * factor.multiplier) >> (factor.shift - 1)) + 1) >> 1;
    return result > limit ? limit : result < -limit ? -limit : (int32_t)result;
}

/* Rescales 32 bits. Two short products give bits 16 to 47 of the long one. */
static inline int32_t rescale_word(int32_t value, rescale_factor factor)
{
    if (factor.shift <= 16) {
        return rescale_long(value, factor);
    }
    const int32_t high = (value >> 16) * factor.multiplier;
    const int32_t low = (value & 0xFFFF) * factor.multiplier;
    return round_shift(high + (low >> 16), factor.shift - 16);
}

/* Rescales up to 17 bits. */
static inline int32_t rescale_short(int32_t value, rescale_factor factor)
{
    return round_shift(value * factor.multiplier, factor.shift);
}

/* Looks an int16 code up in a table of 513 entries, which lie 128 codes apart. */
static inline int32_t interpolate(const int16_t *table, int32_t code)
{
    const int16_t *knot = table + ((code + 32768) >> 7);
    return knot[0] + (((knot[1] - knot[0]) * (code & 127) + 64) >> 7);
}

/* The leading zero bits of a positive number. Armv6-M has no instruction for it. */
static inline int32_t leading_zeros(int32_t value)
{
    int32_t zeros = 1;
    for (int32_t step = 16; step > 0; step >>= 1) {
        if (value >> (31 - step) == 0) {
            value <<= step;
            zeros += step;
        }
    }
    return zeros;
}

#endif
