// The part of XLA's stable C interface for foreign functions (version 0.1) that the handler uses.
//
// A library built on jaxlib's own headers loads only on that jaxlib or a later one. Declaring the
// layout here makes one build serve them all. A test holds it to the installed jaxlib's header.
#pragma once

#include <cstddef>
#include <cstdint>

#define NTKBATCH_EXPORT extern "C" __attribute__((visibility("default")))

namespace ntkbatch::xla {

constexpr int kMajorVersion = 0, kMinorVersion = 1;
constexpr int kMetadataExtension = 1, kExecuteStage = 3, kInvalidArgument = 3, kArray = 1;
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

struct Array {
  int dtype;
  std::size_t size;
  void* data;
};

struct Attributes {
  std::size_t struct_size;
  Extension* extension_start;
  std::int64_t size;
  int* types;
  void** names;
  void** items;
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

struct GetStream {
  std::size_t struct_size;
  Extension* extension_start;
  Context* ctx;
  void* stream;
};

struct Api {
  std::size_t struct_size;
  Extension* extension_start;
  Version api_version;
  void* internal_api;
  Error* (*create_error)(CreateError*);
  void* unused_message;
  void (*destroy_error)(DestroyError*);
  void* unused_register;
  Error* (*get_stream)(GetStream*);
  void* unused[6];
  Error* (*schedule)(Schedule*);
};

struct CallFrame {
  std::size_t struct_size;
  Extension* extension_start;
  const Api* api;
  Context* ctx;
  int stage;
  Buffers args, rets;
  Attributes attrs;
};

inline std::int64_t count(const Buffer& buffer) {
  std::int64_t elements = 1;
  for (std::int64_t axis = 0; axis < buffer.rank; ++axis) elements *= buffer.dims[axis];
  return elements;
}

// A handler's answer to any call. `execute` returns a fault, or null.
inline Error* answer(CallFrame* frame, const char* (*execute)(const CallFrame&)) {
  Extension* extension = frame->extension_start;
  if (extension && extension->type == kMetadataExtension) {
    Metadata* metadata = reinterpret_cast<MetadataExtension*>(extension)->metadata;
    metadata->api_version = {sizeof(Version), nullptr, kMajorVersion, kMinorVersion};
    metadata->traits = 0;
    return nullptr;
  }
  const char* fault = frame->stage == kExecuteStage ? execute(*frame) : nullptr;
  if (!fault) return nullptr;
  CreateError error{sizeof error, nullptr, fault, kInvalidArgument};
  return frame->api->create_error(&error);
}

}  // namespace ntkbatch::xla
