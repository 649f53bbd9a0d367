#include "mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "compute/failure.h"

namespace llama_main {
namespace {

using namespace executorch::runtime;

const size_t kPage = sysconf(_SC_PAGESIZE);

// XNNPACK frees a weight once it has packed a copy, and then the file's pages need not stay in memory.
void drop_pages(void*, void* data, size_t size) {
  const uintptr_t begin = (uintptr_t(data) + kPage - 1) / kPage * kPage, end = (uintptr_t(data) + size) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  require(file >= 0, std::strerror(errno));
  size_ = lseek(file, 0, SEEK_END);
  // One page of zeros follows the file, because XNNPACK reads a little past the end of a tensor.
  void* room = mmap(nullptr, size_ + kPage, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void* data = room == MAP_FAILED ? room : mmap(room, size_, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, 0);
  close(file);
  if (data == MAP_FAILED && room != MAP_FAILED) munmap(room, size_ + kPage);
  require(data != MAP_FAILED, "it cannot be mapped into memory");
  data_ = static_cast<char*>(data);
}

MappedFile::~MappedFile() { munmap(data_, size_ + kPage); }

void MappedFile::patch(size_t offset, std::string_view from, std::string_view to) {
  require(offset + from.size() <= size_ && from == std::string_view(data_ + offset, to.size()), "it changed while being loaded");
  char* page = data_ + offset / kPage * kPage;
  require(mprotect(page, data_ + offset + to.size() - page, PROT_READ | PROT_WRITE) == 0, std::strerror(errno));
  std::memcpy(data_ + offset, to.data(), to.size());
}

void MappedFile::restore_state() const {
  for (const Copy& copy : copies_) std::memcpy(copy.to, data_ + copy.offset, copy.size);
}

Result<FreeableBuffer> MappedFile::load(size_t offset, size_t size, const SegmentInfo& info) const {
  if (offset > size_ || size > size_ - offset) return Error::InvalidProgram;
  return FreeableBuffer(data_ + offset, size, info.segment_type == SegmentInfo::Type::Program ? nullptr : drop_pages);
}

Error MappedFile::load_into(size_t offset, size_t size, const SegmentInfo&, void* buffer) const {
  if (offset > size_ || size > size_ - offset) return Error::InvalidProgram;
  std::memcpy(buffer, data_ + offset, size);
  copies_.push_back({buffer, offset, size});
  return Error::Ok;
}

}  // namespace llama_main
