// Where each layer's keys and values lie in the pages of a sequence.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/kernels.h"

namespace llama_main {

// What one layer remembers, as the file declares it.
struct LayerState {
  int kv_heads, dim;
  int window;  // how many positions a token sees, itself included. 0 is all of them
};

// Layers with the same window keep and drop positions together, so they form a group that shares its pages.
// A page has each layer's blocks of keys and then its blocks of values, for kPageTokens positions.
class Layout {
 public:
  struct Group {
    int window;
    size_t page_bytes;
  };
  struct Layer : LayerState {
    size_t group, offset;
  };

  // A sequence can always go back this many tokens, so a window's pages outlive it by as many.
  static constexpr int kRewindTokens = 256;

  Layout(const std::vector<LayerState>& layers, Element element);

  Element element() const { return element_; }
  const std::vector<Group>& groups() const { return groups_; }
  const std::vector<Layer>& layers() const { return layers_; }

  // The most that a sequence holds on its way to `tokens`, in calls of up to kRewindTokens.
  size_t sequence_bytes(int tokens) const;
  // Of all the pages that exist now, each counted once.
  std::atomic<size_t> used_bytes{0};

 private:
  Element element_;
  std::vector<Group> groups_;
  std::vector<Layer> layers_;
};

constexpr int pages_for(int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

}  // namespace llama_main
