#include "layout.h"

#include <algorithm>

namespace llama_main {

Layout::Layout(const std::vector<LayerState>& layers, Element element) : element_(element) {
  for (const LayerState& layer : layers) {
    auto group = std::find_if(groups_.begin(), groups_.end(), [&](Group each) { return each.window == layer.window; });
    if (group == groups_.end()) group = groups_.insert(group, {layer.window, 0});
    layers_.push_back({layer, size_t(group - groups_.begin()), group->page_bytes});
    group->page_bytes += 2 * layer.kv_heads * block_bytes(element, layer.dim);
  }
}

size_t Layout::sequence_bytes(int tokens) const {
  size_t bytes = 0;
  for (const Group& group : groups_) {
    const int window_pages = pages_for(int64_t{group.window} + 2 * kRewindTokens) + 1;
    bytes += group.page_bytes * (group.window ? std::min(pages_for(tokens), window_pages) : pages_for(tokens));
  }
  return bytes;
}

}  // namespace llama_main
