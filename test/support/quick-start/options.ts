import { compiled } from '../paths';

/** Later versions name V8's flag otherwise, and their module loader differs. They run the tests without these savings. */
export const IS_NODE_20 = process.versions.node.startsWith('20.');

/**
 * Has V8 optimize only the code that is very hot. A test's process ends, or goes on to other code, before the rest
 * would repay the optimizer's work.
 */
export const V8_FLAGS = IS_NODE_20 ? ['--interrupt-budget=400000'] : [];

/**
 * Options of `node` for a process that runs the build. Only `npm test` sets QUICK_START to 1, so the benchmarks measure
 * processes that start as a user's do.
 */
export const QUICK_START =
  IS_NODE_20 && process.env.QUICK_START === '1'
    ? [...V8_FLAGS, '-r', compiled('test/support/quick-start/replay')]
    : [];
