/* A walk over any number of axes, through two tensors at once. */
#ifndef SMIDGEN_WALK_H
#define SMIDGEN_WALK_H

#include <stdint.h>

/* The innermost axis is a row, which the kernel loops over itself. */
typedef struct {
    int32_t length;      /* of a row */
    int32_t steps[2];    /* along a row, in each tensor */
    int32_t rank;        /* the axes around the row */
    const int32_t *axes; /* for each, from the inside out: its size and its two strides */
} walk_plan;

typedef struct {
    int32_t offsets[2]; /* of the row, in each tensor */
    int32_t *counters;  /* one per axis, in scratch */
} walk_state;

static inline walk_state first_row(const walk_plan *plan, void *scratch)
{
    const walk_state state = {{0, 0}, scratch};
    for (int32_t axis = 0; axis < plan->rank; axis++) {
        state.counters[axis] = 0;
    }
    return state;
}

/* Moves on like an odometer. Returns 0 after the last row. */
static inline int next_row(const walk_plan *plan, walk_state *state)
{
    for (int32_t axis = 0; axis < plan->rank; axis++) {
        const int32_t *entry = plan->axes + 3 * axis;
        const int32_t done = state->counters[axis];
        const int carries = done + 1 == entry[0];
        const int32_t move = carries ? -done : 1;
        state->counters[axis] += move;
        state->offsets[0] += move * entry[1];
        state->offsets[1] += move * entry[2];
        if (!carries) {
            return 1;
        }
    }
    return 0;
}

#endif
