//! Finding and loading the two libraries.

use std::path::PathBuf;
use std::{env, fs};

use halay::gpu::Raw;
use halay::{DType, Op, Result, World};
use halay_cuda::nccl::interface::{self, Config, PROTOTYPES};
use halay_cuda::nccl::{Communicator, Nccl};

/// A job with no GPU buffer loads neither.
pub fn cpu_job(world: &World) -> Result<()> {
    world.allreduce(&mut 1u8, Op::Sum)?;
    world.submit("loss").allreduce(1.0f32, Op::Sum)?.wait()?;
    world.gpu().synchronize()?;
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("libcuda") && !maps.contains("libnccl"), "{maps}");
    Ok(())
}

/// A first call, on GPU 7.
pub fn open(world: &World) -> Result<()> {
    world.gpu().allreduce(&mut unsafe { Raw::new(0, DType::F32, &[0], 7, 0) }, Op::Sum)
}

/// Says which NCCL is found, and starts a communicator on no GPU in particular.
pub fn nccl(_: &World) -> Result<()> {
    let nccl = load()?;
    println!("NCCL {} from {}", nccl.version, nccl.path.display());
    if halay_cuda::Driver::is_installed() {
        return Ok(());
    }
    let communicator = Communicator::start(&nccl, None, nccl.unique_id()?, (0, 1))?;
    while !communicator.is_idle()? {}
    Ok(())
}

fn load() -> Result<Nccl> {
    Nccl::load(env::var_os("HALAY_NCCL_LIB").map(PathBuf::from).as_deref())
}

/// Prints what Halay believes of `nccl.h`, as C++ that compiles only if it is true.
pub fn header(_: &World) -> Result<()> {
    let assert = |claim: String| println!("static_assert({claim});");
    let types =
        "Float16 Bfloat16 Float32 Float64 Int8 Uint8 - - Int32 Uint32 Int64 Uint64".split(' ');
    let ops = "Sum Prod Min Max - -".split(' ');
    let codes = (DType::ALL.iter().map(|&dtype| interface::data_type(dtype)).zip(types))
        .chain(Op::ALL.iter().map(|&op| interface::reduction(op)).zip(ops))
        .chain([
            (Some(interface::SUCCESS), "Success"),
            (Some(interface::IN_PROGRESS), "InProgress"),
        ]);
    for (code, name) in codes {
        assert_eq!(code.is_none(), name == "-");
        code.into_iter().for_each(|code| assert(format!("nccl{name} == {code}")));
    }
    assert(format!("NCCL_VERSION_CODE == {}", load()?.version.0));
    assert(format!("NCCL_API_MAGIC == {}", interface::MAGIC));
    assert(format!("NCCL_CONFIG_UNDEF_INT == {}", interface::UNDEFINED));
    assert(format!("sizeof(ncclUniqueId) == {}", size_of::<interface::Id>()));
    assert(format!("offsetof(ncclConfig_t, minCTAs) == {}", size_of::<Config>()));
    macro_rules! fields {
        ($($field:ident),*) => { [$((stringify!($field), std::mem::offset_of!(Config, $field))),*] };
    }
    for (field, offset) in fields!(size, magic, version, blocking, cgaClusterSize) {
        assert(format!("offsetof(ncclConfig_t, {field}) == {offset}"));
    }
    for (name, parameters, result) in PROTOTYPES {
        let sizes: Vec<_> = [result].into_iter().chain(*parameters).map(usize::to_string).collect();
        assert(format!("has_sizes<{}>({name})", sizes.join(", ")));
    }
    Ok(())
}
