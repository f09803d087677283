/* Finds similar texts. similarity/near.py explains the method, and has the same three steps in NumPy. */
#include "kernel.h"

/* A piece is a run of five characters. Each takes 21 bits. */
enum { PIECE_CHARACTERS = 5, CHARACTER_BITS = 21, MOST_BINS = 256 };

static const u64 GOLDEN_RATIO = 0x9E3779B97F4A7C15u;
static const u64 EMPTY_BIN = UINT64_MAX;

/* The last step of SplitMix64, after which each bit depends on all the others. */
INLINE u64 scramble(u64 word) {
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9u;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBu;
    return word ^ (word >> 31);
}

INLINE u64 choose_bin(u64 hash, i64 bins) { return ((hash >> 32) * (u64)bins) >> 32; }

/* A position among the pieces of a text of valid UTF-8. */
typedef struct {
    const u8 *at;
    const u8 *end;
    u128 recent; /* the latest characters, with the last in the lowest bits */
    i64 character_count;
} Pieces;

INLINE Pieces start_pieces(Span text) { return (Pieces){.at = text.at, .end = text.at + text.size}; }

INLINE u32 read_character(Pieces *pieces) {
    u32 character = *pieces->at++;
    if (character < 0x80) return character;
    int following = 1 + (character >= 0xE0) + (character >= 0xF0);
    character &= 0x3Fu >> following;
    for (int index = 0; index < following && pieces->at < pieces->end; index++) {
        character = (character << 6) | (*pieces->at++ & 0x3Fu);
    }
    return character;
}

/* Sets `hash` to that of the next piece, or returns false at the end. A text shorter than a piece is one piece. */
INLINE bool hash_next_piece(Pieces *pieces, u64 *hash) {
    if (pieces->at == pieces->end) return false;
    do {
        /* Adding 1 tells a NUL from no character at all. */
        pieces->recent = (pieces->recent << CHARACTER_BITS) | (read_character(pieces) + 1);
        pieces->character_count++;
    } while (pieces->character_count < PIECE_CHARACTERS && pieces->at < pieces->end);
    u64 last_three = (u64)pieces->recent & ((1ull << (3 * CHARACTER_BITS)) - 1);
    u64 first_two = (u64)(pieces->recent >> (3 * CHARACTER_BITS)) & ((1ull << (2 * CHARACTER_BITS)) - 1);
    *hash = scramble(last_three + scramble(first_two + GOLDEN_RATIO));
    return true;
}

/* Writes the signature of a text that is not empty: a byte for each bin, from the least hash that falls into it. */
INLINE void sign_text(Span text, i64 bins, u8 *signature) {
    u64 least[MOST_BINS];
    memset(least, 0xFF, sizeof least);
    Pieces pieces = start_pieces(text);
    u64 hash;
    while (hash_next_piece(&pieces, &hash)) {
        u64 bin = choose_bin(hash, bins);
        /* Halving keeps a hash from being taken for EMPTY_BIN. */
        u64 halved = hash >> 1;
        least[bin] = halved < least[bin] ? halved : least[bin];
    }
    for (i64 bin = 0; bin < bins; bin++) {
        /* An empty bin borrows from other bins, in an order that is the same for every text. */
        u64 found = least[bin];
        for (u64 attempt = 1; found == EMPTY_BIN; attempt++) {
            found = least[choose_bin(scramble(attempt * GOLDEN_RATIO + bin), bins)];
        }
        signature[bin] = (u8)scramble(found + bin);
    }
}

/* Writes a signature of `bins` bytes for each text. That of an empty text is all zeros. */
EXPORT void sign_texts(const Texts *texts, i64 bins, u8 *signatures) {
    for (i64 index = 0; index < texts->count; index++) {
        Span text = text_at(texts, index);
        u8 *signature = signatures + index * bins;
        if (text.size) sign_text(text, bins, signature);
        else memset(signature, 0, bins);
    }
}

/* Returns at how many places two signatures have the same byte. `size` must be a multiple of 16. */
INLINE i64 count_equal_bytes(const u8 *first, const u8 *second, i64 size) {
    Vector lane_counts = {0};
    for (i64 offset = 0; offset < size; offset += 16) {
        /* A comparison gives -1 in each lane where it holds. */
        lane_counts -= (Vector)(load_vector(first + offset) == load_vector(second + offset));
    }
    i64 count = 0;
    for (int lane = 0; lane < 16; lane++) count += lane_counts[lane];
    return count;
}

/* Chooses a partner for each of `count` queries, among its targets from its start up to its stop. The partner is the
 * first row of another group whose signature has the most equal bytes, and at least `least_equal`. It is -1 if there
 * is no such row. */
EXPORT void choose_partners(const u8 *signatures, i64 bins, const i64 *groups, const i64 *targets, const i64 *queries,
                            const i64 *starts, const i64 *stops, i64 count, i64 least_equal, i64 *partners) {
    for (i64 index = 0; index < count; index++) {
        i64 query = queries[index];
        i64 most_equal = least_equal - 1;
        partners[index] = -1;
        for (i64 place = starts[index]; place < stops[index] && most_equal < bins; place++) {
            i64 target = targets[place];
            if (groups[target] == groups[query]) continue;
            i64 equal = count_equal_bytes(signatures + query * bins, signatures + target * bins, bins);
            if (equal > most_equal) {
                most_equal = equal;
                partners[index] = target;
            }
        }
    }
}

enum { IN_FIRST = 1, IN_SECOND = 2 };

/* A hash table of the pieces of two texts, with linear probing. */
typedef struct {
    u64 *hashes;
    u8 *owners; /* for each slot, which of the texts have its piece. A free slot has 0 */
    u64 slots;  /* a power of two */
    i64 shared_count;
    i64 total_count;
} PieceSet;

/* Adds the pieces of a text. `owner` is IN_FIRST, and then IN_SECOND. */
INLINE void add_pieces(PieceSet *set, Span text, u8 owner) {
    Pieces pieces = start_pieces(text);
    u64 hash;
    while (hash_next_piece(&pieces, &hash)) {
        u64 slot = hash & (set->slots - 1);
        while (set->owners[slot] && set->hashes[slot] != hash) slot = (slot + 1) & (set->slots - 1);
        set->total_count += set->owners[slot] == 0;
        set->shared_count += owner == IN_SECOND && set->owners[slot] == IN_FIRST;
        set->hashes[slot] = hash;
        set->owners[slot] |= owner;
    }
}

/* Counts, for each pair of texts, the distinct pieces that both have and that either has. */
EXPORT i64 compare_texts(const Texts *firsts, const Texts *seconds, i64 *shared, i64 *total) {
    /* One allocation holds a set's hashes and then its owners, and serves every pair that it is large enough for. */
    u64 *memory = NULL;
    u64 capacity = 0;
    for (i64 index = 0; index < firsts->count; index++) {
        Span first = text_at(firsts, index);
        Span second = text_at(seconds, index);
        u64 slots = 16;
        while (slots < 2 * (u64)(first.size + second.size)) slots *= 2;
        if (slots > capacity) {
            free(memory);
            memory = malloc(slots * (sizeof(u64) + sizeof(u8)));
            if (!memory) return NO_MEMORY;
            capacity = slots;
        }
        PieceSet set = {.hashes = memory, .owners = (u8 *)(memory + slots), .slots = slots};
        memset(set.owners, 0, slots);
        add_pieces(&set, first, IN_FIRST);
        add_pieces(&set, second, IN_SECOND);
        shared[index] = set.shared_count;
        total[index] = set.total_count;
    }
    free(memory);
    return 0;
}
