/* Data movement. Everything here counts bytes, so it serves any element type. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "walk.h"

static void copy_bytes(const void *input, void *output, int32_t count)
{
    memmove(output, input, (size_t)count);
}

/* Units of bytes that other kernels see as any type. */
typedef union SMIDGEN_MAY_ALIAS {
    uint8_t bits;
} any_byte;

typedef union SMIDGEN_MAY_ALIAS {
    uint16_t bits;
    uint8_t bytes[2];
} any_halfword;

typedef union SMIDGEN_MAY_ALIAS {
    uint32_t bits;
    uint8_t bytes[4];
} any_word;

/* Runs the statement with `unit` as the type of 1, 2 or 4 bytes that divides all its addresses. */
#define IN_UNITS(bytes, ...)        \
    if ((bytes) == 4) {             \
        typedef any_word unit;      \
        __VA_ARGS__                 \
    } else if ((bytes) == 2) {      \
        typedef any_halfword unit;  \
        __VA_ARGS__                 \
    } else {                        \
        typedef any_byte unit;      \
        __VA_ARGS__                 \
    }

#ifdef SMIDGEN_PLAIN_C /* which cannot say that a union may hold any type */
#define COPY_UNIT(from, to) memmove(to, from, sizeof(unit))
#else
#define COPY_UNIT(from, to) \
    (((unit *)(void *)(to))->bits = ((const unit *)(const void *)(from))->bits)
#endif

/* Copies at least one unit forwards, so `to` may overlap `from` from below. It moves `to` on. */
#define COPY_PIECE(from, to, bytes)                                  \
    {                                                                \
        const uint8_t *next = (from), *const end = next + (bytes);   \
        do {                                                         \
            COPY_UNIT(next, to);                                     \
            (to) += sizeof(unit);                                    \
            next += sizeof(unit);                                    \
        } while (next != end);                                       \
    }

typedef struct {
    walk_plan walk; /* through the input and the output */
    int32_t piece;  /* the bytes that lie side by side in both */
    int32_t unit;
} strided_params;

static void copy_strided(const strided_params *p, const void *input, void *output, void *scratch)
{
    const int32_t piece = p->piece, from_step = p->walk.steps[0], gap = p->walk.steps[1] - piece;
    walk_state row = first_row(&p->walk, scratch);
    do {
        int32_t from = row.offsets[0], left = p->walk.length;
        uint8_t *to = (uint8_t *)output + row.offsets[1];
        IN_UNITS(p->unit, for (;; from += from_step, to += gap) {
            COPY_PIECE((const uint8_t *)input + from, to, piece)
            if (--left == 0) break;
        })
    } while (next_row(&p->walk, &row));
}

typedef struct {
    strided_params copy;
    int32_t start; /* where the input's first byte goes */
    int32_t total; /* the output's bytes */
    uint32_t fill; /* the new elements' bytes, repeated */
} pad_params;

/* Fills up to `end`, and moves `to` there. */
#define FILL_GAP(to, end)                                                     \
    for (uint8_t *const gap_end = (end); (to) != gap_end; (to) += sizeof(unit)) { \
        COPY_UNIT(&fill, to);                                                  \
    }

/* Writes the output strictly in order, so that it may overlap the input. */
static void pad_tensor(const pad_params *p, const void *input, void *output, void *scratch)
{
    const walk_plan *walk = &p->copy.walk;
    const int32_t piece = p->copy.piece, from_step = walk->steps[0], to_step = walk->steps[1];
    const uint32_t fill = p->fill;
    uint8_t *const first = output, *to = first;
    walk_state row = first_row(walk, scratch);
    IN_UNITS(p->copy.unit, {
        do {
            int32_t from = row.offsets[0], place = p->start + row.offsets[1];
            for (int32_t left = walk->length; left > 0; left--) {
                FILL_GAP(to, first + place)
                COPY_PIECE((const uint8_t *)input + from, to, piece)
                from += from_step;
                place += to_step;
            }
        } while (next_row(walk, &row));
        FILL_GAP(to, first + p->total)
    })
}

typedef struct {
    walk_plan walk;         /* only counts: a row is the last axis that has indices */
    const int32_t *offsets; /* of each position in the input, axis by axis from the inside out */
    int32_t piece, unit;
} gather_params;

static void gather_pieces(const gather_params *p, const void *input, void *output, void *scratch)
{
    const walk_plan *walk = &p->walk;
    const int32_t piece = p->piece, *const last = p->offsets + walk->length;
    walk_state row = first_row(walk, scratch);
    uint8_t *to = output;
    do {
        const uint8_t *line = input;
        const int32_t *offsets = last, *pick = p->offsets;
        for (int32_t axis = 0; axis < walk->rank; axis++) {
            line += offsets[row.counters[axis]];
            offsets += walk->axes[3 * axis];
        }
        IN_UNITS(p->unit, if (piece == sizeof(unit)) {
            for (; pick != last; to += sizeof(unit)) {
                COPY_UNIT(line + *pick++, to);
            }
        } else {
            while (pick != last) COPY_PIECE(line + *pick++, to, piece)
        })
    } while (next_row(walk, &row));
}

/* Returns -1, and reads nothing outside the table, if an index is not one of its rows.
 * Indices from `lowest` to -1 count from the table's end. */
static int look_up_rows(const void *table, const void *input, void *output, int32_t count,
    int32_t rows, int32_t row_bytes, int32_t lowest)
{
    const int32_t *indices = input;
    for (int32_t i = 0; i < count; i++) {
        if (indices[i] < lowest || indices[i] >= rows) {
            return -1;
        }
        const int32_t index = indices[i] < 0 ? indices[i] + rows : indices[i];
        const uint8_t *row = (const uint8_t *)table + index * row_bytes;
        memcpy((uint8_t *)output + i * row_bytes, row, (size_t)row_bytes);
    }
    return 0;
}

typedef struct {
    walk_plan walk; /* through the input in bytes, and through the indices in elements */
    int32_t extent; /* of the indexed axis */
    int32_t stride; /* along that axis */
    int32_t piece, unit;
} pick_params;

/* A negative index counts from the end, and one that is still outside takes the nearest end. */
static void pick_by_indices(
    const pick_params *p, const void *input, const void *indices, void *output, void *scratch)
{
    const pick_params k = *p; /* a copy, which no store to the output can change */
    walk_state row = first_row(&k.walk, scratch);
    uint8_t *to = output;
    do {
        for (int32_t i = 0; i < k.walk.length; i++) {
            int32_t index = ((const int32_t *)indices)[row.offsets[1] + i * k.walk.steps[1]];
            index += index < 0 ? k.extent : 0;
            index = index < 0 ? 0 : index < k.extent ? index : k.extent - 1;
            const int32_t from = row.offsets[0] + i * k.walk.steps[0] + index * k.stride;
            IN_UNITS(k.unit, COPY_PIECE((const uint8_t *)input + from, to, k.piece))
        }
    } while (next_row(&k.walk, &row));
}
