//! TensorFlow's C interface for operations and kernels, behind safe types.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use halay::{Error, ErrorKind, Result};
use libloading::Library;

use super::callback::Callback;
use super::pool::Block;

type Pointer = *mut c_void;
type Text = *const c_char;

static API: OnceLock<Api> = OnceLock::new();
static MUST_TAKE_CALLBACKS: AtomicBool = AtomicBool::new(false);

macro_rules! functions {
    ($($name:ident($($type:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?),*
        }

        /// # Safety
        /// `library` must be TensorFlow's, and stay loaded.
        unsafe fn bind(library: &Library) -> Result<Api, libloading::Error> {
            // SAFETY: the types are those of TensorFlow's headers.
            Ok(unsafe { Api { $($name: *library.get(stringify!($name))?),* } })
        }
    };
}

functions! {
    TF_NewStatus() -> Pointer;
    TF_DeleteStatus(Pointer);
    TF_SetStatus(Pointer, c_int, Text);
    TF_GetCode(Pointer) -> c_int;
    TF_Message(Pointer) -> Text;

    TF_NewOpDefinitionBuilder(Text) -> Pointer;
    TF_OpDefinitionBuilderAddAttr(Pointer, Text);
    TF_OpDefinitionBuilderAddInput(Pointer, Text);
    TF_OpDefinitionBuilderAddOutput(Pointer, Text);
    TF_OpDefinitionBuilderSetIsStateful(Pointer, bool);
    TF_OpDefinitionBuilderSetShapeInferenceFunction(Pointer, unsafe extern "C" fn(Pointer, Pointer));
    TF_ShapeInferenceContextSetUnknownShape(Pointer, Pointer);
    TF_RegisterOpDefinition(Pointer, Pointer);

    TF_NewAsyncKernelBuilder(
        Text,
        Text,
        unsafe extern "C" fn(Pointer) -> Pointer,
        unsafe extern "C" fn(Pointer, Pointer, Pointer),
        unsafe extern "C" fn(Pointer)
    ) -> Pointer;
    TF_KernelBuilder_HostMemory(Pointer, Text);
    TF_RegisterKernelBuilder(Text, Pointer, Pointer);
    TF_OpKernelConstruction_GetAttrSize(Pointer, Text, *mut i32, *mut i32, Pointer);
    TF_OpKernelConstruction_GetAttrString(Pointer, Text, *mut u8, usize, Pointer);

    TF_NumInputs(Pointer) -> c_int;
    TF_GetInput(Pointer, c_int, *mut Pointer, Pointer);
    TF_AllocateOutput(Pointer, c_int, c_int, *const usize, c_int, usize, Pointer) -> Pointer;
    TF_ForwardInputOrAllocateOutput(
        Pointer, *const c_int, c_int, c_int, *const usize, c_int, *mut c_int, Pointer
    ) -> Pointer;
    TF_SetOutput(Pointer, c_int, Pointer, Pointer);
    TF_OpKernelContext_Failure(Pointer, Pointer);
    TF_RunAsyncOpKernelDoneCallback(Pointer);

    TF_NewTensor(
        c_int, *const usize, c_int, *mut u8, usize, unsafe extern "C" fn(*mut u8, usize, Pointer), Pointer
    ) -> Pointer;
    TF_DeleteTensor(Pointer);
    TF_TensorType(Pointer) -> c_int;
    TF_NumDims(Pointer) -> c_int;
    TF_Dim(Pointer, c_int) -> usize;
    TF_TensorData(Pointer) -> Pointer;
    TF_TensorByteSize(Pointer) -> usize;
}

/// A stateful operation whose one attribute of text is `plan`.
pub struct Definition {
    pub name: &'static CStr,
    pub attributes: &'static [&'static CStr],
    pub inputs: &'static [&'static CStr],
    pub outputs: &'static [&'static CStr],
}

/// What carries out one node of a graph, perhaps in several runs at once.
pub trait Kernel: Clone + Send + Sync + 'static {
    fn new(plan: &[u8]) -> Self;

    /// It must not block for long, unless TensorFlow runs it eagerly.
    fn compute(self, context: Context);
}

/// One run of a kernel. TensorFlow goes on when this is dropped.
pub struct Context {
    context: Pointer,
    done: Option<Done>,
}

enum Done {
    Kept(Pointer),
    Taken(Callback),
}

/// A hold on a tensor's memory.
pub struct Tensor(Pointer);

// SAFETY: an asynchronous kernel may use its context on any thread, one at a time.
unsafe impl Send for Context {}
// SAFETY: a tensor's count of holds is atomic, and the rest never changes.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

/// Takes the functions from TensorFlow's `libtensorflow_framework`. Returns whether that is new.
pub fn load(path: &Path, version: (u32, u32)) -> Result<bool> {
    MUST_TAKE_CALLBACKS.store(version < (2, 22), Relaxed);
    // SAFETY: TensorFlow has loaded it already, and it is never unloaded.
    let api = unsafe { Library::new(path).and_then(|library| bind(Box::leak(library.into()))) };
    Ok(API.set(api.map_err(|cause| Error::new(ErrorKind::System, cause))?).is_ok())
}

fn api() -> &'static Api {
    API.wait()
}

/// Makes a call that reports through a status.
fn checked<T>(call: impl FnOnce(&Api, Pointer) -> T) -> Result<T> {
    let api = api();
    // SAFETY: the status lives until its text is copied.
    unsafe {
        let status = (api.TF_NewStatus)();
        let result = call(api, status);
        let failure = ((api.TF_GetCode)(status) != 0).then(|| {
            Error::new(
                ErrorKind::System,
                CStr::from_ptr((api.TF_Message)(status)).to_string_lossy(),
            )
        });
        (api.TF_DeleteStatus)(status);
        failure.map_or(Ok(result), Err)
    }
}

impl Definition {
    /// Its outputs have unknown shapes, which Python refines.
    pub fn register(&self) -> Result<()> {
        // SAFETY: the builder is used until it is registered, and copies every text.
        checked(|api, status| unsafe {
            let builder = (api.TF_NewOpDefinitionBuilder)(self.name.as_ptr());
            for (add, specifications) in [
                (api.TF_OpDefinitionBuilderAddAttr, &[c"plan: string"][..]),
                (api.TF_OpDefinitionBuilderAddAttr, self.attributes),
                (api.TF_OpDefinitionBuilderAddInput, self.inputs),
                (api.TF_OpDefinitionBuilderAddOutput, self.outputs),
            ] {
                specifications.iter().for_each(|text| add(builder, text.as_ptr()));
            }
            (api.TF_OpDefinitionBuilderSetIsStateful)(builder, true);
            let unknown = api.TF_ShapeInferenceContextSetUnknownShape;
            (api.TF_OpDefinitionBuilderSetShapeInferenceFunction)(builder, unknown);
            (api.TF_RegisterOpDefinition)(builder, status);
        })
    }

    /// The arguments `on_host` are in host memory, whatever the `device`.
    pub fn add_kernel<K: Kernel>(&self, device: &CStr, on_host: &[&CStr]) -> Result<()> {
        let (name, device) = (self.name.as_ptr(), device.as_ptr());
        // SAFETY: as in `register`, and the three functions agree on the kernel's type.
        checked(|api, status| unsafe {
            let builder = (api.TF_NewAsyncKernelBuilder)(
                name,
                device,
                create::<K>,
                compute::<K>,
                delete::<K>,
            );
            on_host.iter().for_each(|it| (api.TF_KernelBuilder_HostMemory)(builder, it.as_ptr()));
            (api.TF_RegisterKernelBuilder)(name, builder, status);
        })
    }
}

unsafe extern "C" fn create<K: Kernel>(node: Pointer) -> Pointer {
    // SAFETY: TensorFlow has checked the node against its definition, and writes so many bytes.
    let plan = checked(|api, status| unsafe {
        let (name, mut entries, mut bytes) = (c"plan".as_ptr(), 0, 0);
        (api.TF_OpKernelConstruction_GetAttrSize)(node, name, &mut entries, &mut bytes, status);
        let mut plan = vec![0; bytes.max(0) as usize];
        (api.TF_OpKernelConstruction_GetAttrString)(
            node,
            name,
            plan.as_mut_ptr(),
            plan.len(),
            status,
        );
        plan
    });
    Box::into_raw(Box::new(K::new(&plan.unwrap_or_default()))).cast()
}

unsafe extern "C" fn compute<K: Kernel>(kernel: Pointer, context: Pointer, done: Pointer) {
    let done = Some(match MUST_TAKE_CALLBACKS.load(Relaxed) {
        false => Done::Kept(done),
        // SAFETY: these versions pass such a function. Running what is left frees any copy.
        true => unsafe {
            let taken = Callback::take(done);
            (api().TF_RunAsyncOpKernelDoneCallback)(done);
            Done::Taken(taken)
        },
    });
    // SAFETY: it came from `create`, and TensorFlow keeps it at least until the context is dropped.
    // A kernel's own clone serves it beyond that.
    unsafe { &*kernel.cast::<K>() }.clone().compute(Context { context, done });
}

unsafe extern "C" fn delete<K: Kernel>(kernel: Pointer) {
    // SAFETY: it came from `create`, and is deleted once.
    drop(unsafe { Box::from_raw(kernel.cast::<K>()) });
}

unsafe extern "C" fn give_back(_: *mut u8, _: usize, block: Pointer) {
    // SAFETY: it came from `set_output_in`, and its tensor is gone.
    unsafe { Box::from_raw(block.cast::<Block>()) }.give_back();
}

/// An output may be set once, and must have the type that the node gives it.
impl Context {
    pub fn input_count(&self) -> usize {
        // SAFETY: the context lives until this is dropped.
        unsafe { (api().TF_NumInputs)(self.context) as usize }
    }

    pub fn input(&self, index: usize) -> Result<Tensor> {
        let mut tensor = ptr::null_mut();
        // SAFETY: as above, and TensorFlow checks the index.
        checked(|api, status| unsafe {
            (api.TF_GetInput)(self.context, index as c_int, &mut tensor, status)
        })?;
        Ok(Tensor(tensor))
    }

    pub fn allocate_output(&self, index: usize, dtype: i32, shape: &[usize]) -> Result<Tensor> {
        let (index, rank) = (index as c_int, shape.len() as c_int);
        // SAFETY: as above, and the shape has that many dimensions. The length goes unused.
        checked(|api, status| unsafe {
            (api.TF_AllocateOutput)(self.context, index, dtype, shape.as_ptr(), rank, 0, status)
        })
        .map(Tensor)
    }

    /// Makes the `input` an output if nothing else holds it, and says whether it did.
    pub fn forward_or_allocate(
        &self,
        (input, output): (usize, usize),
        shape: &[usize],
    ) -> Result<(Tensor, bool)> {
        let (input, output, rank) = (input as c_int, output as c_int, shape.len() as c_int);
        let (context, shape, mut forwarded) = (self.context, shape.as_ptr(), -1);
        // SAFETY: as above.
        let tensor = checked(|api, status| unsafe {
            let forward = api.TF_ForwardInputOrAllocateOutput;
            forward(context, &input, 1, output, shape, rank, &mut forwarded, status)
        })?;
        Ok((Tensor(tensor), forwarded >= 0))
    }

    pub fn set_output(&self, index: usize, tensor: &Tensor) -> Result<()> {
        // SAFETY: as above.
        checked(|api, status| unsafe {
            (api.TF_SetOutput)(self.context, index as c_int, tensor.0, status)
        })
    }

    /// Makes an output of `block`, which TensorFlow gives back to the pool.
    pub fn set_output_in(
        &self,
        index: usize,
        dtype: i32,
        shape: &[usize],
        block: Block,
    ) -> Result<Tensor> {
        let (rank, start, bytes) = (shape.len() as c_int, block.start(), block.bytes());
        let block = Box::into_raw(block.into()).cast();
        // SAFETY: the block lives until it is given back. One that is too short makes no tensor.
        let tensor = unsafe {
            (api().TF_NewTensor)(dtype, shape.as_ptr(), rank, start, bytes, give_back, block)
        };
        assert!(!tensor.is_null(), "a block has the size of its tensor");
        let tensor = Tensor(tensor);
        self.set_output(index, &tensor).map(|()| tensor)
    }

    pub fn fail(&self, (code, text): (i32, String)) {
        let text = CString::new(text).unwrap_or_default();
        // SAFETY: as above, and the status copies the text.
        let _ = checked(|api, status| unsafe {
            (api.TF_SetStatus)(status, code, text.as_ptr());
            (api.TF_OpKernelContext_Failure)(self.context, status);
        });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        match self.done.take() {
            // SAFETY: it is called once, and the context is not used afterwards.
            Some(Done::Kept(done)) => unsafe { (api().TF_RunAsyncOpKernelDoneCallback)(done) },
            Some(Done::Taken(done)) => done.run(),
            None => {}
        }
    }
}

impl Tensor {
    pub fn dtype(&self) -> i32 {
        // SAFETY: the tensor lives until this is dropped.
        unsafe { (api().TF_TensorType)(self.0) }
    }

    pub fn shape(&self) -> crate::tensor::Shape {
        // SAFETY: as above.
        unsafe { (0..(api().TF_NumDims)(self.0)).map(|at| (api().TF_Dim)(self.0, at)).collect() }
    }

    pub fn address(&self) -> usize {
        // SAFETY: as above.
        unsafe { (api().TF_TensorData)(self.0) }.expose_provenance()
    }

    pub fn bytes(&self) -> usize {
        // SAFETY: as above.
        unsafe { (api().TF_TensorByteSize)(self.0) }
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: it is deleted once.
        unsafe { (api().TF_DeleteTensor)(self.0) }
    }
}
