//! With the `cuda` feature, compiles `cuda/` to PTX and machine code for the library to embed.

#[cfg(feature = "cuda")]
#[allow(dead_code, reason = "only the header is needed here")]
#[path = "src/kernel/abi/mod.rs"]
mod abi;

fn main() -> anyhow::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(fp8_products)");
    #[cfg(feature = "cuda")]
    kernels::build()?;
    Ok(())
}

#[cfg(feature = "cuda")]
mod kernels {
    use anyhow::{Context, Result, bail, ensure};
    use std::hash::{DefaultHasher, Hash, Hasher};
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::{env, fs};

    const OLDEST_ARCH: u32 = 75;
    const HOPPER: u32 = 90;
    const FLAGS: [&str; 3] = ["-std=c++17", "-O3", "-Icuda"];

    /// Every module, with the architectures that it is built for.
    const MODULES: &[(&str, std::ops::RangeInclusive<u32>)] = &[
        ("cuda/activation.cu", 0..=u32::MAX),
        ("cuda/group_norm.cu", 0..=u32::MAX),
        ("cuda/ada_layer_norm.cu", 0..=u32::MAX),
        ("cuda/norm.cu", 0..=u32::MAX),
        ("cuda/qkv.cu", 0..=u32::MAX),
        ("cuda/rope.cu", 0..=u32::MAX),
        ("cuda/softmax.cu", 0..=u32::MAX),
        ("cuda/sample/sample.cu", 0..=u32::MAX),
        ("cuda/sample/amend.cu", 0..=u32::MAX),
        ("cuda/recurrent/conv.cu", 0..=u32::MAX),
        ("cuda/recurrent/delta_recurrent.cu", 0..=u32::MAX),
        ("cuda/recurrent/delta_solve.cu", 80..=u32::MAX),
        ("cuda/recurrent/delta_carry.cu", 80..=u32::MAX),
        ("cuda/recurrent/hopper_carry.cu", HOPPER..=HOPPER),
        ("cuda/experts/route.cu", 0..=u32::MAX),
        ("cuda/experts/pairs.cu", 0..=u32::MAX),
        ("cuda/linear/dense_general.cu", 0..=u32::MAX),
        ("cuda/linear/gather.cu", 0..=u32::MAX),
        ("cuda/linear/packed_general.cu", 0..=u32::MAX),
        ("cuda/linear/unpack.cu", 0..=u32::MAX),
        ("cuda/linear/vector.cu", 80..=u32::MAX),
        ("cuda/linear/join.cu", 80..=HOPPER - 1),
        ("cuda/linear/fp8_operands.cu", HOPPER..=HOPPER),
        ("cuda/linear/hopper_fp8.cu", HOPPER..=HOPPER),
        ("cuda/linear/batch.cu", 80..=u32::MAX),
        ("cuda/linear/hopper_batch.cu", HOPPER..=HOPPER),
        ("cuda/attention/general.cu", 0..=u32::MAX),
        ("cuda/attention/merge.cu", 0..=u32::MAX),
        ("cuda/attention/widen.cu", 80..=u32::MAX),
        ("cuda/attention/decode.cu", 80..=u32::MAX),
        ("cuda/attention/qkv_decode.cu", 80..=u32::MAX),
        ("cuda/attention/ordered.cu", 80..=u32::MAX),
        ("cuda/attention/latent.cu", 80..=u32::MAX),
        ("cuda/attention/prefill.cu", 80..=u32::MAX),
        ("cuda/attention/hopper_latent.cu", HOPPER..=HOPPER),
        ("cuda/attention/hopper_prefill.cu", HOPPER..=HOPPER),
        ("cuda/linear/chained.cu", 80..=u32::MAX),
        ("cuda/few/few_whole.cu", 80..=u32::MAX),
        ("cuda/few/few_chosen.cu", 80..=u32::MAX),
        ("cuda/experts/chosen_vector.cu", 80..=u32::MAX),
        ("cuda/linear/packed_vector.cu", 80..=u32::MAX),
        ("cuda/linear/packed_batch_f16.cu", 80..=u32::MAX),
        ("cuda/linear/packed_batch_bf16.cu", 80..=u32::MAX),
    ];
    const INT8_MODULES: [&str; 2] = ["cuda/int8/int8_tokens.cu", "cuda/int8/int8_batch.cu"];
    /// Modules with these in their names use `wgmma` on Hopper.
    const WGMMA_MODULES: [&str; 2] = ["hopper_", "packed_batch_"];

    pub fn build() -> Result<()> {
        println!("cargo::rerun-if-changed=cuda");
        let out_dir = PathBuf::from(env::var("OUT_DIR")?);
        let toolkit = Toolkit::find()?;
        let arch = toolkit.architecture()?;
        toolkit.export(arch)?;
        // Only there does cuBLAS take scales by row or by block.
        if arch == HOPPER && toolkit.release() >= Some([12, 9]) {
            println!("cargo::rustc-cfg=fp8_products");
        }
        for (name, text) in crate::abi::header::c_headers() {
            fs::write(out_dir.join(name), text)?;
        }

        let modules: Vec<Module> = MODULES
            .iter()
            .filter(|(_, archs)| archs.contains(&arch))
            .map(|(source, _)| source)
            .chain(INT8_MODULES.iter().filter(|_| crate::abi::has_int8_products(arch)))
            .map(|source| {
                // `wgmma` exists only in the "a" target, whose code runs on no other GPU.
                let uses_wgmma = WGMMA_MODULES.iter().any(|part| source.contains(part));
                let suffix = if uses_wgmma && arch == HOPPER { "a" } else { "" };
                Module { source: source.into(), target: format!("sm_{arch}{suffix}") }
            })
            .collect();
        compile_all(&modules, &toolkit, &out_dir)?;

        let entries: String = modules.iter().map(|module| module.rust_entry(arch)).collect();
        let index = format!("const ARCH: u32 = {arch};\nstatic IMAGES: &[Image] = &[{entries}];\n");
        Ok(fs::write(out_dir.join("images.rs"), index)?)
    }

    fn compile_all(modules: &[Module], toolkit: &Toolkit, out_dir: &Path) -> Result<()> {
        let queue = std::sync::Mutex::new(modules.iter().rev());
        let next = || queue.lock().ok()?.next();
        let work = || std::iter::from_fn(next).try_for_each(|m| m.compile(toolkit, out_dir));
        let jobs = env::var("NUM_JOBS")?.parse::<usize>()?.clamp(1, modules.len());
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|w| w.join().ok().context("nvcc failed: see above")?)
        })
    }

    struct Module {
        source: PathBuf,
        target: String,
    }

    impl Module {
        fn name(&self) -> String {
            self.source.file_stem().unwrap_or_default().to_string_lossy().into_owned()
        }

        /// The stems of its kernels' names, and the sizes of their parameters.
        fn handles(&self) -> Vec<(&str, usize)> {
            let own = crate::abi::kernels::ALL.iter().filter(|(module, ..)| *module == self.name());
            own.map(|&(_, stem, bytes)| (stem, bytes)).collect()
        }

        fn rust_entry(&self, arch: u32) -> String {
            let name = self.name();
            let file = |extension| format!(r#"concat!(env!("OUT_DIR"), "/{name}.{extension}")"#);
            // From sm_90 on, candle's own kernels run on no later architecture either.
            let ptx = match arch >= HOPPER {
                true => r#""""#.into(),
                false => format!("include_str!({})", file("ptx")),
            };
            format!(
                "Image {{ name: {name:?}, cubin: include_bytes!({}), ptx: {ptx} }},",
                file("cubin")
            )
        }

        fn compile(&self, toolkit: &Toolkit, out_dir: &Path) -> Result<()> {
            let output = |extension| out_dir.join(self.name()).with_extension(extension);
            let mut hasher = DefaultHasher::new();
            (&self.target, FLAGS, &toolkit.version, self.handles()).hash(&mut hasher);
            ["NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"].map(var).hash(&mut hasher);
            hash_with_includes(&self.source, out_dir, &mut hasher)?;
            let fingerprint = hasher.finish().to_string();
            if fs::read_to_string(output("fingerprint")).is_ok_and(|old| old == fingerprint) {
                return Ok(());
            }

            // bindgen_cuda compares only the source's time, and would keep the stale PTX.
            for stale in ["fingerprint", "ptx"] {
                fs::remove_file(output(stale)).ok();
            }
            let flags = [format!("-I{}", out_dir.display()), format!("-arch={}", self.target)];
            let flags = FLAGS.into_iter().chain(flags.map(|flag| &*flag.leak()));
            let builder = bindgen_cuda::Builder::default().kernel_paths(vec![&self.source]);
            let builder = builder.include_paths(Vec::<PathBuf>::new());
            let Ok(_) = flags.fold(builder, bindgen_cuda::Builder::arg).build_ptx();

            self.check_parameters(&fs::read_to_string(output("ptx"))?)?;

            // Assembling now spares every new process the driver's compilation.
            let mut ptxas = Command::new("ptxas");
            ptxas.arg(format!("-arch={}", self.target)).arg(output("ptx"));
            stdout_of(ptxas.arg("-o").arg(output("cubin")))?;
            Ok(fs::write(output("fingerprint"), fingerprint)?)
        }

        /// Each kernel's argument must have the size of the struct that its handle names.
        fn check_parameters(&self, ptx: &str) -> Result<()> {
            for entry in ptx.split(".entry ").skip(1) {
                let (name, rest) = entry.split_once('(').context("an entry has no parameters")?;
                let declared = rest.split(')').next().unwrap_or_default().trim();
                let matches = |&(stem, bytes): &(&str, usize)| {
                    name.starts_with(stem) && declared.ends_with(&format!("_param_0[{bytes}]"))
                };
                ensure!(
                    self.handles().iter().any(matches),
                    "src/kernel/abi/kernels.rs has no handle for {name}({declared})"
                );
            }
            Ok(())
        }
    }

    /// Hashes a source and the headers of ours that it reaches, which are generated or are named
    /// from `cuda/`.
    fn hash_with_includes(path: &Path, out_dir: &Path, hasher: &mut DefaultHasher) -> Result<()> {
        let text = fs::read_to_string(path).with_context(|| format!("reading {path:?}"))?;
        text.hash(hasher);
        text.lines()
            .filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"'))
            .map(|name| if name.starts_with("abi") { out_dir } else { "cuda".as_ref() }.join(name))
            .try_for_each(|header| hash_with_includes(&header, out_dir, hasher))
    }

    struct Toolkit {
        nvcc: PathBuf,
        /// The folder that holds `include/cuda.h`.
        root: PathBuf,
        version: String,
    }

    impl Toolkit {
        fn find() -> Result<Self> {
            let roots: Vec<PathBuf> = ["CUDA_ROOT", "CUDA_PATH", "CUDA_HOME"]
                .into_iter()
                .filter_map(var)
                .chain(["/usr/local/cuda".into(), "/opt/cuda".into()])
                .map(PathBuf::from)
                .collect();
            let nvcc = env::split_paths(&env::var_os("PATH").unwrap_or_default())
                .chain(roots.iter().map(|root| root.join("bin")))
                .map(|folder| folder.join("nvcc").with_extension(env::consts::EXE_EXTENSION))
                .find(|path| path.is_file())
                .context(
                    "the `cuda` feature needs nvcc. Install the CUDA toolkit, then put its bin \
                     folder on PATH",
                )?;
            let beside_nvcc = nvcc.ancestors().nth(2).into_iter().flat_map(|prefix| {
                [prefix.into(), prefix.join(format!("targets/{}-linux", env::consts::ARCH))]
            });
            let root = beside_nvcc.chain(roots).find(|root| root.join("include/cuda.h").is_file());
            let root = root.context(
                "found nvcc but not cuda.h. Set CUDA_ROOT to the folder that holds include/cuda.h",
            )?;
            let version = stdout_of(Command::new(&nvcc).arg("--version"))?;
            println!("cargo::rerun-if-changed={}", nvcc.display());
            Ok(Self { nvcc, root, version })
        }

        fn release(&self) -> Option<[u32; 2]> {
            let (release, _) = self.version.split_once("release ")?.1.split_once(',')?;
            let (major, minor) = release.split_once('.')?;
            Some([major.parse().ok()?, minor.parse().ok()?])
        }

        /// The compute capability to build for, as in 90.
        fn architecture(&self) -> Result<u32> {
            let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
            let chosen = var("CANDLE_FUSED_COMPUTE_CAP").or(var("CUDA_COMPUTE_CAP"));
            let text = match chosen {
                Some(text) => text,
                None => stdout_of(Command::new("nvidia-smi").args(query)).context(
                    "cannot tell which GPU to build for. Set CUDA_COMPUTE_CAP: 80 for an A100, \
                     89 for an RTX 40, 90 for an H100",
                )?,
            };
            // Of several GPUs, the oldest. Before sm_90, its code runs on the others too.
            let parse =
                |line: &str| line.trim().trim_end_matches('a').replace('.', "").parse().ok();
            let Some(arch) = text.lines().map(parse).min().flatten() else {
                bail!("{text:?} is not a compute capability. Set CUDA_COMPUTE_CAP to one, like 90");
            };
            ensure!(arch >= OLDEST_ARCH, "sm_{arch} is too old: the kernels need sm_{OLDEST_ARCH}");
            let known = stdout_of(Command::new(&self.nvcc).arg("--list-gpu-code"))?;
            ensure!(
                known.split_whitespace().any(|code| code == format!("sm_{arch}")),
                "this nvcc cannot build for sm_{arch}. Install a newer CUDA toolkit, or set \
                 CUDA_COMPUTE_CAP to one of: {}",
                known.replace("sm_", "").replace('\n', " ")
            );
            Ok(arch)
        }

        /// Puts what was found where bindgen_cuda looks, as it panics on anything else.
        fn export(&self, arch: u32) -> Result<()> {
            let path = env::var_os("PATH").unwrap_or_default();
            let folders = self.nvcc.parent().map(PathBuf::from).into_iter();
            let path = env::join_paths(folders.chain(env::split_paths(&path)))?;
            // SAFETY: no other thread has started yet.
            unsafe {
                env::set_var("PATH", path);
                env::set_var("CUDA_PATH", &self.root);
                env::set_var("CUDA_COMPUTE_CAP", arch.to_string());
            }
            Ok(())
        }
    }

    /// Reads a variable, and has Cargo build again when it changes.
    fn var(name: &str) -> Option<String> {
        println!("cargo::rerun-if-env-changed={name}");
        env::var(name).ok().filter(|value| !value.is_empty())
    }

    fn stdout_of(command: &mut Command) -> Result<String> {
        let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{command:?} failed:\n{errors}");
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
