/* A window that slides over an NHWC tensor. */
#ifndef SMIDGEN_WINDOW_H
#define SMIDGEN_WINDOW_H

#include <stdint.h>

typedef struct {
    int32_t extent; /* of the input */
    int32_t size;   /* of the output */
    int32_t kernel;
    int32_t stride;
    int32_t dilation;
    int32_t before; /* the padding ahead of the input */
} window_axis;

typedef struct {
    int32_t batch;
    int32_t depth; /* the input's channels */
    window_axis rows;
    window_axis columns;
} window_plan;

/* The taps of one window, along one axis, that fall inside the input. */
typedef struct {
    int32_t first;
    int32_t count;
    int32_t position; /* of the first one in the input */
} tap_span;

static inline tap_span clip_taps(const window_axis *axis, int32_t output)
{
    tap_span span = {0, axis->kernel, output * axis->stride - axis->before};
    for (; span.count > 0 && span.position < 0; span.position += axis->dilation) {
        span.first++;
        span.count--;
    }
    while (span.count > 0 && span.position + (span.count - 1) * axis->dilation >= axis->extent) {
        span.count--;
    }
    return span;
}

/* One output pixel's window. */
typedef struct {
    int32_t image, row, column;
    tap_span rows, columns;
    int32_t start; /* the input element under its first tap inside the input */
} window_place;

/* Fills in the taps of `place`. Returns 0 if it lies past the last pixel. */
static inline int locate_window(const window_plan *plan, window_place *place)
{
    if (place->column == plan->columns.size) {
        place->column = 0;
        if (++place->row == plan->rows.size) {
            place->row = 0;
            if (++place->image == plan->batch) {
                return 0;
            }
        }
    }
    place->rows = clip_taps(&plan->rows, place->row);
    place->columns = clip_taps(&plan->columns, place->column);
    if (place->rows.count == 0 || place->columns.count == 0) {
        place->rows.count = 0;
        place->start = 0;
        return 1;
    }
    const int32_t line = place->image * plan->rows.extent + place->rows.position;
    place->start = (line * plan->columns.extent + place->columns.position) * plan->depth;
    return 1;
}

/* One channel's window as runs, each of which is one dot product. Strides count elements. */
typedef struct {
    int32_t rows, row_stride, row_weights;
    int32_t runs, run_stride;
    int32_t length, step;
    int32_t first_weight;
} window_runs;

static inline window_runs split_into_runs(
    const window_plan *window, int32_t group_depth, const window_place *place)
{
    const int32_t taps = place->columns.count;
    window_runs split;
    split.rows = place->rows.count;
    split.row_stride = window->rows.dilation * window->columns.extent * window->depth;
    split.row_weights = window->columns.kernel * group_depth;
    split.runs = taps;
    split.run_stride = window->columns.dilation * window->depth;
    split.length = group_depth;
    split.step = 1;
    split.first_weight = place->rows.first * split.row_weights + place->columns.first * group_depth;
    if (group_depth == 1) { /* depthwise: a run goes across the taps */
        split.runs = 1;
        split.length = taps;
        split.step = split.run_stride;
    } else if (split.run_stride == group_depth) { /* the taps of a row lie side by side */
        split.runs = 1;
        split.length *= taps;
    }
    return split;
}

#endif
