// The twin of dtypesweep/arrays.py.

// Either may be a vector, on the CPU.
template <typename Word, typename Position>
DEVICE auto hash_word(Word unkeyed, Position position) {
  auto word = converted<u64>(unkeyed) + (converted<u64>(position) + 1) * 0x9E3779B97F4A7C15ull;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return word ^ word >> 31;
}

// A number from 0 to 1. `start` is a hash_word, cut to 32 bits.
template <typename Place>
DEVICE auto uniform_number(u32 start, Place place) {
  auto word = converted<u32>(place) * 0x9E3779B9u + start;
  word = (word ^ word >> 16) * 0x85EBCA6Bu;
  word = (word ^ word >> 13) * 0xC2B2AE35u;
  return converted<float>(word >> 8) * 0x1p-24f;
}
