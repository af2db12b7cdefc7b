// The names and descriptions of error codes. These calls are neither counted nor made to fail.
#include "hip.h"

#define NAME_CASE(name, code, text) \
  case code:                        \
    return #name;
#define TEXT_CASE(name, code, text) \
  case code:                        \
    return text;

EXPORT const char* hipGetErrorName(int error) {
  switch (error) { HIP_ERRORS(NAME_CASE) }
  return "hipErrorUnknown";
}

EXPORT const char* hipGetErrorString(int error) {
  switch (error) { HIP_ERRORS(TEXT_CASE) }
  return "unknown error";
}
