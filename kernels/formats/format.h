// The dtype that a program is for. The host defines FORMAT, a type of elements.h, and SCALING, one
// of scalings.h. TILE_ROWS, the rows whose scales take turns in memory, must be declared first.

#include "formats/elements.h"

typedef FORMAT Format;
constexpr int BITS = Format::BITS;

#include "formats/scalings.h"

typedef SCALING Scaling;

// A run is the codes of a row that are held in registers at once.
constexpr int RUN = BITS % 16 ? 32 : 8;
constexpr int RUN_WORDS = RUN * BITS / 32;

template <typename Word>
struct RunOf {
  Word words[RUN_WORDS + (Format::TAIL_BITS > 0)];

  DEVICE auto level(int index) const { return Format::level(words, index * BITS); }

  // The level less `zero`, at no cost beyond the level's own.
  template <typename Real>
  DEVICE Real centred(int index, Real zero) const {
    if constexpr (Format::OFFSET && BITS <= NARROW_BITS) {
      return small_integer<BITS>(words, index * BITS, 0, zero);
    }
    return level(index);
  }

  // Those at `index` and `index + 4` as float16, for an element whose levels it holds exactly.
  template <typename Element = Format>
  DEVICE u32 centred_pair(int index, float zero) const {
    if constexpr (Element::DECODES_PAIRS) return Element::level_pair(words, index * BITS, zero);
    return pack_halves(centred(index, zero), centred(index + 4, zero));
  }
};
