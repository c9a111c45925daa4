import { reloadLayout } from '../../collections/layout-cache';
import type { Staged } from '../../commands/command';
import { hasArity } from '../../commands/table';
import { traitsOf } from '../../commands/traits';
import { generationsInUse } from '../../layout/manifest';
import type { Layout } from '../../layout/stored-key';
import { RELOAD } from '../../protocol/lua';
import type { Bytes } from '../../redis/bytes';
import { isReplyError } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import type { CommandWords, RawReplies, Request } from '../../redis/transport';
import { asRedisWould, Unsupported } from '../refusals';
import type { StageableCall } from './staged-calls';

// The commands of a transaction on sharded keys, and their results.

export const ABORTED = 'EXECABORT Transaction discarded because of previous errors.';

/** One command of a transaction. With neither `call` nor `failure`, it is sent as it is. */
export interface Step<Raw> {
  readonly request: Request<Raw>;
  /** Only on a sharded key. */
  readonly call?: StageableCall;
  /** In place of a call whose arguments are bad. */
  readonly failure?: Error;
}

/** Whether it has the wrong number of arguments, for which Redis aborts the whole transaction. */
export function isMalformed({ name, args }: CommandWords): boolean {
  const { command } = traitsOf(name);
  return command !== undefined && !hasArity(command, args);
}

export function refused(name: string, key: Bytes, why: string): Error {
  return new Unsupported(name, key, `${why}, so nothing was applied`);
}

/** Cuts `replies` into one list for each list of commands. */
export function sharedOut<Reply>(replies: readonly Reply[], commandLists: readonly unknown[][]): Reply[][] {
  let end = 0;
  return commandLists.map(({ length }) => {
    end += length;
    return replies.slice(end - length, end);
  });
}

/** A call's result, from the results of the commands that it was staged as. */
export async function resultOf<Raw>(
  replies: RawReplies<Raw>,
  call: StageableCall,
  staged: Staged,
  results: (Raw | Error)[],
): Promise<Raw | Error> {
  const failure = results.find((result) => result instanceof Error);
  if (failure) return failure;
  const reply = await staged.finish(results.map((result) => replies.decode(result as Raw)));
  return replies.encode(reply, call.shape);
}

/** An error of Redis's is one command's result. Any other fails the whole transaction, and so is thrown. */
export function asResult(error: unknown): Error {
  const failure = asRedisWould(error);
  if (isReplyError(failure)) return failure;
  throw failure;
}

export function runByItself<Raw>(replies: RawReplies<Raw>, call: StageableCall): Promise<Raw | Error> {
  return call.run().then((reply) => replies.encode(reply, call.shape), asResult);
}

/**
 * Finds the keys that expired, or were deleted by a raw command, after the guard had run. For each it gives the first
 * step whose work on its shards counts for nothing. Only a TTL command notices that the key is gone, so if none had
 * found the key before, that is the first step of all.
 */
export async function endedMeanwhile<Raw>(
  steps: Step<Raw>[],
  resultLists: (Raw | Error)[][],
): Promise<Map<Layout, number>> {
  const found = new Set<Layout>();
  const ended = new Map<Layout, number>();
  for (const [at, { call }] of steps.entries()) {
    if (!call || ended.has(call.layout)) continue;
    const results = resultLists[at]!;
    if (results.some((result) => isReplyError(result, RELOAD))) {
      ended.set(call.layout, found.has(call.layout) ? at : 0);
    } else if (call.fields.length === 0 && results.length > 0) {
      found.add(call.layout);
    }
  }
  // A key that has only moved on to another layout still has what was written.
  await fanOutOver([...ended.keys()], async (layout) => {
    const now = await reloadLayout(layout.key.connection, layout.key.name);
    const ids = generationsInUse(layout.manifest).map(({ id }) => id);
    if (generationsInUse(now.manifest).some(({ id }) => ids.includes(id))) ended.delete(layout);
  });
  return ended;
}
