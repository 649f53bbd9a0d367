// There are two pools: ours, and ExecuTorch's, which XNNPACK and its other kernels use. A call uses only one.
#pragma once

namespace llama_main {

// While one exists, this thread's parallel work goes to the chosen pool, and the other stays asleep.
class PoolChoice {
 public:
  explicit PoolChoice(bool own);
  ~PoolChoice();
};

}  // namespace llama_main
