//! Real agents against a scripted model. `.ci/isolated` installs them, and runs these tests in a
//! network namespace that has only loopback.

mod claude;
mod model;
