// The part of XLA's stable C interface for foreign functions (version 0.1) that the handler uses.
//
// A library built on jaxlib's own headers loads only on that jaxlib or a later one. Declaring the
// layout here makes one build serve them all. A test holds it to the installed jaxlib's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ntkbatch::xla {

constexpr int kMajorVersion = 0, kMinorVersion = 1;
constexpr int kMetadataExtension = 1, kExecuteStage = 3, kInvalidArgument = 3;
constexpr int kInt32 = 4, kFloat32 = 11, kFloat64 = 12;

struct Error;
struct Context;

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  std::size_t struct_size;
  Extension* extension_start;
  int major_version, minor_version;
};

struct Metadata {
  std::size_t struct_size;
  Version api_version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension extension_base;
  Metadata* metadata;
};

struct Buffer {
  std::size_t struct_size;
  Extension* extension_start;
  int dtype;
  void* data;
  std::int64_t rank;
  std::int64_t* dims;
};

struct Buffers {
  std::size_t struct_size;
  Extension* extension_start;
  std::int64_t size;
  int* types;
  Buffer** items;
};

struct CreateError {
  std::size_t struct_size;
  Extension* extension_start;
  const char* message;
  int errc;
};

struct DestroyError {
  std::size_t struct_size;
  Extension* extension_start;
  Error* error;
};

struct Schedule {
  std::size_t struct_size;
  Extension* extension_start;
  Context* ctx;
  void (*task)(void*);
  void* data;
};

struct Api {
  std::size_t struct_size;
  Extension* extension_start;
  Version api_version;
  void* internal_api;
  Error* (*create_error)(CreateError*);
  void* unused_message;
  void (*destroy_error)(DestroyError*);
  void* unused[8];
  Error* (*schedule)(Schedule*);
};

struct CallFrame {
  std::size_t struct_size;
  Extension* extension_start;
  const Api* api;
  Context* ctx;
  int stage;
  Buffers args, rets;
};

}  // namespace ntkbatch::xla
