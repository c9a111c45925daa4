import { KeyshardError } from '../../errors';
import type { StoredKey } from '../../layout/stored-key';
import type { MemoryNeed } from '../../pacing/health';
import type { Checkpoint, Pacer } from '../../pacing/pacer';

/** What decides when a pass of a move sends its next batch. */
export interface Pacing {
  readonly pacer: Pacer;
  readonly checkpoint: Checkpoint;
  readonly need: MemoryNeed;
  /** If given, `need` applies only to the nodes at these addresses. */
  readonly addresses?: readonly string[];
}

/** What a move that frees its source does to memory. The move of a cache may make Redis evict keys, as its plan has said. */
export function needOfMove({ cache }: { cache: boolean }): MemoryNeed {
  return cache ? 'may evict' : 'moves data';
}

/** The error for a move that cannot go on. `reason` is a whole sentence. */
export function moveStopped(key: StoredKey, reason: string): KeyshardError {
  return new KeyshardError(
    'MOVE_STOPPED',
    `The move of ${key.label} stopped: ${reason} Run ${key.command('abort')} to go back.`,
  );
}
