// Half of the smallest second-level cache that processors with this many registers have.
constexpr f32::Index kCachedFloats = kRegisters >= 32 ? 128 * 1024 : 64 * 1024;

constexpr f32::Routines kFloatRoutines = {
    kLanes,
    kPanelColumns,
    kCachedFloats,
    multiply_block,
    multiply_dots,
    pack_panels,
    copy_rows,
    add_rows,
    transform_patches<SpreadInput>,
    transform_patches<SpreadWeight>,
    transform_patches<SpreadGradient>,
    transform_patches<FoldOutput>,
    transform_patches<FoldWeight>,
};
constexpr const f32::Routines* kFloatRoutinesAddress = &kFloatRoutines;
