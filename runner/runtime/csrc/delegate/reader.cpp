// Slots and enumerations follow backends/xnnpack/serialization/schema.fbs in the executorch wheel.
#include <cmath>
#include <map>
#include <set>

#include "graph.h"

namespace llama_main {
namespace {

struct Unsupported {};
void support(bool condition) {
  if (!condition) throw Unsupported{};
}

enum Datatype { kFp32 = 1, kQcint8 = 6, kQdint8 = 9, kQbint4 = 10 };
enum Quantization { kPerChannel = 1, kPerToken = 3, kPerGroup = 4 };
enum NodeType {
  kFullyConnected = 2,
  kStaticTranspose = 5,
  kConvert = 18,
  kStaticReshape = 20,
  kConcatenate2 = 32,
  kConcatenate3 = 33,
  kConcatenate4 = 34,
  kStaticSlice = 35,
  kBatchMatrixMultiply = 37,
};
const std::map<int, Op> kBinary = {{1, Op::kAdd},       {8, Op::kDivide},    {12, Op::kMinimum},
                                   {15, Op::kMultiply}, {16, Op::kSubtract}, {26, Op::kMaximum}};
const std::map<int, Op> kUnary = {{4, Op::kSigmoid}, {17, Op::kFloor}, {22, Op::kSqrt},  {27, Op::kNegate},
                                  {28, Op::kSquare}, {30, Op::kAbs},   {40, Op::kRsqrt}, {41, Op::kLog},
                                  {42, Op::kGelu},   {43, Op::kTanh},  {44, Op::kExp},   {45, Op::kSin},
                                  {46, Op::kCopy},   {47, Op::kCos}};
constexpr uint32_t kNoValue = 0xFFFFFFFF;
constexpr size_t kMaxColumns = 1 << 15;  // a longer row of bytes could overflow a 32-bit sum

Shape read_shape(Bytes list) {
  Shape shape;
  support(list.size / 4 <= kMaxRank);
  double count = 1;
  for (; size_t(shape.rank) < list.size / 4; shape.rank++)
    count *= std::max<size_t>(1, shape.sizes[shape.rank] = list.read<uint32_t>(4 * shape.rank));
  require(count < 0x1p40, kDamagedDelegate);
  return shape;
}

// The exporter gives its Hadamard matrix this name. XNNPACK's own cache of weights also goes by their names alone.
constexpr std::string_view kHadamardName = "llama-main-hadamard-32";

class Reader {
 public:
  Reader(Bytes flatbuffer, Bytes constants, const std::function<Bytes(std::string_view)>& named_data)
      : root_(flatbuffer, 0), constants_(constants), named_data_(named_data) {}

  Graph read() {
    graph_.values.resize(root_.count(2));
    written_.resize(graph_.values.size());
    for (size_t i = 0; i < graph_.values.size(); i++) read_value(root_.item(2, i), i);
    for (size_t i = 0; i < root_.count(1); i++) read_node(root_.item(1, i));
    for (size_t i = 0; i < graph_.values.size(); i++) support(graph_.values[i].kind != Value::kOutput || written_[i]);
    return std::move(graph_);
  }

 private:
  const uint8_t* constant(uint32_t index, size_t bytes) const {
    support(root_.count(8) > 0);  // the oldest files keep constants another way
    const Table entry = root_.item(8, index);
    const Bytes data =
        entry.string(2).empty() ? constants_.part(entry.scalar<uint64_t>(0), bytes) : named_data_(entry.string(2));
    return data.part(0, bytes).data;
  }

  void read_value(Table entry, int index) {
    const bool quantized = entry.scalar<uint8_t>(0) == 2;
    const Table tensor = quantized ? entry.table(1).table(0) : entry.table(1);
    const int type = tensor.scalar<int16_t>(0);
    const uint32_t buffer = tensor.scalar(3), flags = tensor.scalar(5);
    Value& value = graph_.values[index];
    value.shape = read_shape(tensor.vector(2));
    require(indices_.emplace(tensor.scalar(6), index).second, kDamagedDelegate);
    support(!tensor.has(7) && flags <= 2 && quantized == (type != kFp32) && !(flags && (buffer || quantized)));
    if (quantized) {
      read_quantized(value, type, buffer, entry.table(1).scalar<uint8_t>(1), entry.table(1).table(2));
    } else if (buffer) {
      value.kind = Value::kConstant;
      value.data = reinterpret_cast<const float*>(constant(buffer, value.shape.count() * sizeof(float)));
      if (root_.item(8, buffer).string(2) == kHadamardName) hadamard_matrices_.insert(index);
    } else if (flags) {
      value.kind = flags == 1 ? Value::kInput : Value::kOutput, value.argument = tensor.scalar(4);
    }
    written_[index] = buffer || flags == 1;
  }

  void read_quantized(Value& value, int type, uint32_t buffer, int scheme, Table parameters) const {
    if (type == kQdint8) {
      support(scheme == kPerToken && parameters.scalar(0) == 1 && !buffer);
      value.kind = Value::kQuantized;
      return;
    }
    const bool grouped = type == kQbint4 && scheme == kPerGroup;
    const size_t rows = value.shape.sizes[0], columns = value.shape.sizes[1];
    support((grouped || (type == kQcint8 && scheme == kPerChannel)) && buffer && parameters.scalar(1) == 0);
    support(value.shape.rank == 2 && rows > 0 && rows < 1 << 30 && columns > 0 && columns <= kMaxColumns &&
            columns % kUnit == 0);
    value.kind = Value::kWeights;
    Matrix& m = value.weights.matrix;
    m.bits = grouped ? 4 : 8, m.rows = rows, m.columns = columns,
    m.group = grouped ? parameters.scalar<int32_t>(2) : columns;
    support(m.group > 0 && m.group % kUnit == 0 && m.columns % m.group == 0);
    m.data = constant(buffer, rows * columns * m.bits / 8);
    const size_t count = rows * (columns / m.group);
    if (const uint32_t scales = parameters.scalar(grouped ? 4 : 2)) {
      m.scales = constant(scales, count * (grouped ? 2 : 4));
      return;
    }
    const Bytes inline_scales = parameters.vector(0).part(0, 4 * count);
    if (grouped)
      for (size_t i = 0; i < count; i++) value.scales.push_back((inline_scales.read<uint32_t>(4 * i) + 0x8000) >> 16);
    m.scales = grouped ? static_cast<const void*>(value.scales.data()) : inline_scales.data;
  }

  int find(uint32_t id) const {
    const auto found = indices_.find(id);
    require(found != indices_.end(), kDamagedDelegate);
    return found->second;
  }

  // A float tensor that exists by now.
  int input(uint32_t id) const {
    const int index = find(id);
    support(written_[index] && graph_.values[index].kind <= Value::kConstant);
    return index;
  }

  int output(uint32_t id) {
    const int index = find(id);
    support(!written_[index] && graph_.values[index].kind <= Value::kOutput);
    written_[index] = true;
    return index;
  }

  // A node whose fields from `slot` on are its inputs, its output and its flags.
  Node& add(Node::Kind kind, Table fields, int slot, int inputs) {
    Node node{kind, {}, {}};
    for (int i = 0; i < inputs; i++) node.in.push_back(input(fields.scalar(slot + i)));
    node.out = {output(fields.scalar(slot + inputs))};
    support(fields.scalar(slot + inputs + 1) == 0);
    return graph_.nodes.emplace_back(node);
  }

  void read_node(Table entry) {
    const int type = entry.scalar<uint8_t>(0);
    const Table fields = entry.table(1);
    if (entry.has(3))
      support(entry.table(3).scalar<float>(0) == -INFINITY && entry.table(3).scalar<float>(1) == INFINITY);
    if (kUnary.count(type))
      add(Node::kElementwise, fields, 0, 1).op = kUnary.at(type);
    else if (kBinary.count(type))
      add(Node::kElementwise, fields, 0, 2).op = kBinary.at(type);
    else if (type == kStaticReshape)
      add(Node::kReshape, fields, 2, 1).sizes = read_shape(fields.vector(1));
    else if (type == kStaticTranspose)
      add(Node::kTranspose, fields, 2, 1).sizes = read_shape(fields.vector(1));
    else if (type == kStaticSlice)
      read_slice(fields);
    else if (type >= kConcatenate2 && type <= kConcatenate4)
      read_concat(fields, type - kConcatenate2 + 2);
    else if (type == kBatchMatrixMultiply)
      read_outer_product(fields);
    else if (type == kConvert)
      read_convert(fields);
    else if (type == kFullyConnected)
      read_fully_connected(fields);
    else
      throw Unsupported{};
  }

  void read_slice(Table fields) {
    Node& node = add(Node::kSlice, fields, 3, 1);
    node.offsets = read_shape(fields.vector(1)), node.sizes = read_shape(fields.vector(2));
  }

  void read_concat(Table fields, int parts) {
    Node node{Node::kConcat, {}, {}};
    for (int i = 0; i < parts; i++) node.in.push_back(input(fields.scalar(1 + i)));
    node.out = {output(fields.scalar(5))}, node.axis = fields.scalar(0);
    support(node.axis >= 0 && node.axis < kMaxRank);
    graph_.nodes.push_back(node);
  }

  // How transformers computes rotary angles. Real batched products stay with XNNPACK.
  void read_outer_product(Table fields) {
    Node& node = add(Node::kOuter, fields, 0, 2);
    const Shape& right = graph_.values[node.in[1]].shape;
    support(graph_.values[node.in[0]].shape.last() == 1 && right.rank >= 2 && right.sizes[right.rank - 2] == 1);
    node.op = Op::kMultiply;
  }

  // Quantizing is part of our matrix product, so this only notes the source.
  void read_convert(Table fields) {
    const int quantized = find(fields.scalar(1));
    support(graph_.values[quantized].kind == Value::kQuantized);
    support(sources_.emplace(quantized, input(fields.scalar(0))).second);
  }

  void read_fully_connected(Table fields) {
    const int x = find(fields.scalar(0)), filter = find(fields.scalar(1));
    const int bias = fields.scalar(2) == kNoValue ? -1 : find(fields.scalar(2));
    Value& weights = graph_.values[filter];
    support(fields.scalar(4) == 0 && weights.shape.rank == 2);
    if (bias >= 0)
      support(graph_.values[bias].kind == Value::kConstant &&
              graph_.values[bias].shape.count() == weights.shape.sizes[0]);
    if (weights.kind == Value::kConstant && weights.shape.sizes[0] == 1) {
      Node node{Node::kRowDot, {input(fields.scalar(0)), filter}, {output(fields.scalar(3))}};
      if (bias >= 0) node.in.push_back(bias);
      return graph_.nodes.push_back(node);
    }
    if (bias < 0 && hadamard_matrices_.count(filter))
      return graph_.nodes.push_back({Node::kHadamard, {input(fields.scalar(0))}, {output(fields.scalar(3))}});
    support(weights.kind == Value::kWeights && sources_.count(x));
    Value own = weights;  // a copy, because a matrix may be used again with another bias
    if (!own.scales.empty()) own.weights.matrix.scales = own.scales.data();
    own.weights.matrix.bias = bias < 0 ? nullptr : graph_.values[bias].data;
    graph_.values.push_back(std::move(own));
    graph_.nodes.push_back({Node::kLinear, {sources_[x], int(graph_.values.size()) - 1}, {output(fields.scalar(3))}});
  }

  Table root_;
  Bytes constants_;
  const std::function<Bytes(std::string_view)>& named_data_;
  Graph graph_;
  std::map<uint32_t, int> indices_;  // by the file's id
  std::map<int, int> sources_;       // of each quantized value
  std::set<int> hadamard_matrices_;
  std::vector<bool> written_;
};

}  // namespace

std::optional<Graph> read_graph(Bytes blob, const std::function<Bytes(std::string_view)>& named_data) {
  if (std::memcmp(blob.part(4, 4).data, "XH00", 4) != 0) return std::nullopt;
  const Bytes flatbuffer = blob.part(blob.read<uint32_t>(10), blob.read<uint32_t>(14));
  const uint64_t size = blob.read<uint64_t>(22);
  try {
    return Reader(flatbuffer, size ? blob.part(blob.read<uint32_t>(18), size) : Bytes{}, named_data).read();
  } catch (Unsupported) {
    return std::nullopt;
  }
}

}  // namespace llama_main
