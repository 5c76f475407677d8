//! Keeps a graph from running over memory that has been freed.
//!
//! Our ops name their tensors, and the graph holds on to those. Other kernels, such as candle's, don't.
//! So the graph's nodes are searched for addresses, and their allocations are looked up before each
//! launch. A word that only looks like an address can cost a needless capture, and no more.

use crate::kernel::abi::Ptr;
use crate::kernel::cuda::launch::storage_address;
use candle_core::cuda::WrapErr;
use candle_core::{Result, Tensor};
use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{self, CUgraphNodeType, CUpointer_attribute};
use std::collections::{HashMap, hash_map::Entry};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

pub struct Allocation {
    inside: Ptr,
    /// The allocation's id, which the driver never reuses.
    id: u64,
}

impl Allocation {
    /// `None` also for what a graph allocates by itself, until that has been launched. The driver
    /// answers with zero for an address that it doesn't know, so an error is a real one.
    pub fn at(inside: Ptr) -> Result<Option<Self>> {
        let (mut attribute, mut id) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID, 0u64);
        let mut to = (&raw mut id).cast();
        // SAFETY: the id has that type, and the address is only looked up.
        unsafe { sys::cuPointerGetAttributes(1, &mut attribute, &mut to, inside) }.result().w()?;
        Ok((id != 0).then_some(Self { inside, id }))
    }

    /// If the driver can't tell, it counts as freed, and the next capture reports the error.
    pub fn is_live(&self) -> bool {
        matches!(Self::at(self.inside), Ok(Some(now)) if now.id == self.id)
    }
}

/// A view of each allocation that our ops read or write, by its id.
#[derive(Default)]
pub struct Operands(HashMap<u64, Tensor>);

impl Operands {
    /// What the graph itself allocates is left out, so that its memory can serve again within it.
    pub fn keep(&mut self, tensor: &Tensor) -> Result<()> {
        let Some(Allocation { id, .. }) = Allocation::at(storage_address(tensor)?)? else {
            return Ok(());
        };
        if let Entry::Vacant(entry) = self.0.entry(id) {
            entry.insert(tensor.clone());
        }
        Ok(())
    }

    /// The other allocations that a graph points to. It must not have been launched yet.
    pub fn others_in(&self, graph: &CudaGraph) -> Result<Vec<Allocation>> {
        let (graph, mut count, mut words) = (graph.cu_graph(), 0, Vec::new());
        // SAFETY: the graph is live, and the list has room for `count` nodes.
        unsafe {
            sys::cuGraphGetNodes(graph, null_mut(), &mut count).result().w()?;
            let mut nodes = vec![null_mut(); count];
            if count > 0 {
                sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).result().w()?;
            }
            nodes.into_iter().try_for_each(|node| arguments(node, &mut words))?;
        }
        words.sort_unstable();
        words.dedup();
        let found = words.into_iter().filter_map(|word| Allocation::at(word).transpose());
        let mut others = found.collect::<Result<Vec<_>>>()?;
        others.retain(|allocation| !self.0.contains_key(&allocation.id));
        others.dedup_by_key(|allocation| allocation.id);
        Ok(others)
    }
}

/// # Safety
/// `get` must fill in all of a `T` for this node, unless it fails.
unsafe fn of_node<T>(
    node: sys::CUgraphNode,
    get: unsafe fn(sys::CUgraphNode, *mut T) -> sys::CUresult,
) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    // SAFETY: the caller's.
    unsafe { get(node, value.as_mut_ptr()).result().w().map(|()| value.assume_init()) }
}

/// Adds every word of a node's arguments that could be an address.
///
/// # Safety
/// The node must be live.
unsafe fn arguments(node: sys::CUgraphNode, words: &mut Vec<Ptr>) -> Result<()> {
    // SAFETY: each getter is that of the node's type, and the driver states the arguments' sizes.
    unsafe {
        match of_node(node, |node, to| sys::cuGraphNodeGetType(node, to))? {
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY => {
                let copy = of_node(node, |node, to| sys::cuGraphMemcpyNodeGetParams(node, to))?;
                words.extend([copy.srcDevice, copy.dstDevice]);
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET => {
                words.push(of_node(node, |node, to| sys::cuGraphMemsetNodeGetParams(node, to))?.dst)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => {
                let launch =
                    of_node(node, |node, to| sys::cuGraphKernelNodeGetParams_v2(node, to))?;
                for index in 0.. {
                    let (mut offset, mut size) = (0, 0);
                    match sys::cuFuncGetParamInfo(launch.func, index, &mut offset, &mut size) {
                        // The only way to count a kernel's parameters is to ask for one too many.
                        sys::CUresult::CUDA_ERROR_INVALID_VALUE => break,
                        status => status.result().w()?,
                    }
                    let start = match launch.kernelParams.is_null() {
                        false => *launch.kernelParams.add(index),
                        true => packed_arguments(launch.extra).byte_add(offset),
                    };
                    words
                        .extend((0..size / 8).map(|n| start.cast::<Ptr>().add(n).read_unaligned()));
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// # Safety
/// `extra` must be a launch's pairs of a tag and a value, with a buffer of arguments among them.
unsafe fn packed_arguments(mut extra: *mut *mut c_void) -> *mut c_void {
    const BUFFER_POINTER_TAG: usize = 1;
    // SAFETY: the caller's.
    unsafe {
        while (*extra).addr() != BUFFER_POINTER_TAG {
            extra = extra.add(2);
        }
        *extra.add(1)
    }
}
