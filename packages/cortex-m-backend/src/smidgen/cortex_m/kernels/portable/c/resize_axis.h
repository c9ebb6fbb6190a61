/* Where a bilinear resize reads, along the rows or the columns. */
#ifndef SMIDGEN_RESIZE_AXIS_H
#define SMIDGEN_RESIZE_AXIS_H

#include <stdint.h>

typedef struct {
    int32_t size;        /* of the output */
    int32_t unit;        /* what two weights sum to */
    const int32_t *taps; /* per output: the offsets of its two inputs, and the second's weight */
} resize_axis;

#endif
