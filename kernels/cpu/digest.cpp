// The hash of a matrix's codes, scales or offsets, as dtypesweep/formats/digest.py defines it.

#include "cpu/kernel.h"
#include "common/hash.h"

// A task is a tile, which leaves its sum for the host to add up. A row has `words` of `bytes` each,
// and is padded to `tile_bytes` / 16. Words of 8 bytes are stored as their halves.
struct Digest {
  const u8* tiles;
  i64 rows, words, bytes, tile_bytes;
  u64* sums;

  DEVICE Vector<u64> word(const u8* tile, i64 index) const {
    if (bytes == 1) return converted<u64>(load(tile + index * LANES));
    if (bytes == 2) return converted<u64>(load((const u16*)tile + index * LANES));
    const Bits* halves = (const Bits*)tile;
    if (bytes == 4) return converted<u64>(halves[index]);
    return converted<u64>(halves[2 * index]) | converted<u64>(halves[2 * index + 1]) << 32;
  }

  DEVICE void run(i64 tile, Floats*) const {
    const Vector<u64> row = converted<u64>(LANE) + tile * LANES, start = row * words;
    Vector<u64> sum = 0;
    for (i64 i = 0; i < words; ++i) sum += hash_word(word(tiles + tile * tile_bytes, i), start + i);
    sums[tile] = sum_of(row < rows ? sum : 0);
  }
};
KERNEL(digest, Digest)
