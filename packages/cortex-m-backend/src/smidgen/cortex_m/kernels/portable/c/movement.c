/* Data movement. Everything here counts bytes, so it serves any element type. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "walk.h"

static void copy_bytes(const void *input, void *output, int32_t count)
{
    memmove(output, input, (size_t)count);
}

/* Copies forwards, so `to` may overlap `from` from below. A short run is not worth a call. */
static inline void copy_piece(const uint8_t *from, uint8_t *to, int32_t bytes)
{
    if (bytes > 8) {
        memmove(to, from, (size_t)bytes);
        return;
    }
    for (int32_t i = 0; i < bytes; i++) {
        to[i] = from[i];
    }
}

typedef struct {
    walk_plan walk; /* through the input and the output */
    int32_t piece;  /* the bytes that lie side by side in both */
} strided_params;

static void copy_strided(const strided_params *p, const void *input, void *output, void *scratch)
{
    const int32_t piece = p->piece, from_step = p->walk.steps[0], to_step = p->walk.steps[1];
    const uint8_t *source = input;
    uint8_t *destination = output;
    walk_state row = first_row(&p->walk, scratch);
    do {
        int32_t from = row.offsets[0], to = row.offsets[1];
        const int32_t end = to + p->walk.length * to_step;
        if (piece == 1) {
            for (; to != end; from += from_step, to += to_step) {
                destination[to] = source[from];
            }
        } else {
            for (; to != end; from += from_step, to += to_step) {
                copy_piece(source + from, destination + to, piece);
            }
        }
    } while (next_row(&p->walk, &row));
}

typedef struct {
    strided_params copy;
    int32_t start;   /* where the input's first byte goes */
    int32_t total;   /* the output's bytes */
    uint8_t fill[4]; /* the new elements' bytes, repeated */
} pad_params;

static inline void fill_gap(const pad_params *p, uint8_t *output, int32_t from, int32_t to)
{
    const uint8_t *fill = p->fill;
    if (fill[0] == fill[1] && fill[0] == fill[2] && fill[0] == fill[3]) {
        memset(output + from, fill[0], (size_t)(to - from));
        return;
    }
    for (; from < to; from++) {
        output[from] = fill[from & 3];
    }
}

/* Writes the output strictly in order, so that it may overlap the input. */
static void pad_tensor(const pad_params *p, const void *input, void *output, void *scratch)
{
    const walk_plan *walk = &p->copy.walk;
    walk_state row = first_row(walk, scratch);
    int32_t written = 0;
    do {
        for (int32_t i = 0; i < walk->length; i++) {
            const int32_t from = row.offsets[0] + i * walk->steps[0];
            const int32_t to = p->start + row.offsets[1] + i * walk->steps[1];
            fill_gap(p, output, written, to);
            copy_piece((const uint8_t *)input + from, (uint8_t *)output + to, p->copy.piece);
            written = to + p->copy.piece;
        }
    } while (next_row(walk, &row));
    fill_gap(p, output, written, p->total);
}

typedef struct {
    walk_plan walk;         /* only counts: a row is the last axis that has indices */
    const int32_t *offsets; /* of each position in the input, axis by axis from the inside out */
    int32_t piece;
} gather_params;

static void gather_pieces(const gather_params *p, const void *input, void *output, void *scratch)
{
    const walk_plan *walk = &p->walk;
    walk_state row = first_row(walk, scratch);
    uint8_t *to = output;
    do {
        const uint8_t *line = input;
        const int32_t *offsets = p->offsets + walk->length;
        for (int32_t axis = 0; axis < walk->rank; axis++) {
            line += offsets[row.counters[axis]];
            offsets += walk->axes[3 * axis];
        }
        for (int32_t i = 0; i < walk->length; i++, to += p->piece) {
            copy_piece(line + p->offsets[i], to, p->piece);
        }
    } while (next_row(walk, &row));
}

/* Returns -1, and reads nothing outside the table, if an index is not one of its rows. */
static int look_up_rows(const void *table, const void *input, void *output, int32_t count,
    int32_t rows, int32_t row_bytes)
{
    const int32_t *indices = input;
    for (int32_t i = 0; i < count; i++) {
        if (indices[i] < 0 || indices[i] >= rows) {
            return -1;
        }
        const uint8_t *row = (const uint8_t *)table + indices[i] * row_bytes;
        memcpy((uint8_t *)output + i * row_bytes, row, (size_t)row_bytes);
    }
    return 0;
}

typedef struct {
    walk_plan walk; /* through the input in bytes, and through the indices in elements */
    int32_t extent; /* of the indexed axis */
    int32_t stride; /* along that axis */
    int32_t piece;
} pick_params;

/* A negative index counts from the end, and one that is still outside takes the nearest end. */
static void pick_by_indices(
    const pick_params *p, const void *input, const void *indices, void *output, void *scratch)
{
    const pick_params k = *p; /* a copy, which no store to the output can change */
    walk_state row = first_row(&k.walk, scratch);
    uint8_t *to = output;
    do {
        for (int32_t i = 0; i < k.walk.length; i++, to += k.piece) {
            int32_t index = ((const int32_t *)indices)[row.offsets[1] + i * k.walk.steps[1]];
            index += index < 0 ? k.extent : 0;
            index = index < 0 ? 0 : index < k.extent ? index : k.extent - 1;
            const int32_t from = row.offsets[0] + i * k.walk.steps[0] + index * k.stride;
            copy_piece((const uint8_t *)input + from, to, k.piece);
        }
    } while (next_row(&k.walk, &row));
}
