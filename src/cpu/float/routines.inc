// clang-format off
#include "cpu/float/tiles.inc"
#include "cpu/float/depthwise.inc"
#include "cpu/float/packing.inc"
#include "cpu/float/transforms.inc"
// clang-format on

// A block, the source of the next, and strips of the other matrices share the second-level cache.
constexpr f32::Index kCachedFloats = kRegisters >= 32 ? 64 * 1024 : 32 * 1024;

constexpr f32::Routines kFloatRoutines = {
    kLanes,
    kPanelColumns,
    kCachedFloats,
    kTakesFours,
    multiply_block,
    multiply_dots,
    sliding_loop,
    pack_panels,
    copy_rows,
    add_rows,
    transform_patches<SpreadInput>,
    transform_patches<SpreadWeight>,
    kRuntimeOnly ? nullptr : transform_patches<SpreadGradient>,
    transform_patches<FoldOutput>,
    kRuntimeOnly ? nullptr : transform_patches<FoldWeight>,
};
constexpr const f32::Routines* kFloatRoutinesAddress = &kFloatRoutines;
