import { reloadLayout } from '../collections/layout-cache';
import { asRedisWould } from '../execute/execute';
import type { Staged } from '../commands/staging';
import { hasArity } from '../commands/table';
import { generationsInUse } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { RELOAD } from '../protocol/lua';
import type { Bytes } from '../redis/bytes';
import { isReplyError } from '../redis/failures';
import { fanOutOver } from '../redis/fan-out';
import { type Request, Unsupported, type Wire } from './request';
import type { StageableCall } from './staged-calls';
import { traitsOf } from './traits';

// The commands of a transaction on sharded keys, and their results.

export const ABORTED = 'EXECABORT Transaction discarded because of previous errors.';

export interface Step<Raw> {
  readonly request: Request<Raw>;
  /** Only on a sharded key. */
  readonly call?: StageableCall;
  /** In place of a call whose arguments are bad. */
  readonly failure?: Error;
}

export function isMalformed({ name, args }: Request<unknown>): boolean {
  const { command } = traitsOf(name);
  return command !== undefined && !hasArity(command, args);
}

export function refused(name: string, key: Bytes, why: string): Error {
  return new Unsupported(name, key, `${why}, so nothing was applied`);
}

/** One list of replies for each list of commands. */
export function sharedOut<Reply>(replies: readonly Reply[], commandLists: readonly unknown[][]): Reply[][] {
  let at = 0;
  return commandLists.map(({ length }) => replies.slice(at, (at += length)));
}

export async function resultOf<Raw>(
  wire: Wire<Raw>,
  call: StageableCall,
  plan: Staged,
  items: (Raw | Error)[],
): Promise<Raw | Error> {
  const failure = items.find((item) => item instanceof Error);
  return failure ?? wire.encode(await plan.finish(items.map((item) => wire.decode(item as Raw))), call.shape);
}

export function asResult(error: unknown): Error {
  const failure = asRedisWould(error);
  if (isReplyError(failure)) return failure;
  throw failure;
}

export function runByItself<Raw>(wire: Wire<Raw>, call: StageableCall): Promise<Raw | Error> {
  return call.run().then(
    (reply) => wire.encode(reply, call.shape),
    (error: unknown) => asResult(error),
  );
}

/**
 * For each key that expired, or was deleted raw, after the guard had run: the first step whose work on its shards
 * counts for nothing. Only a TTL command notices, so if none had found the key before, that is the first of all.
 */
export async function endedMeanwhile<Raw>(
  steps: Step<Raw>[],
  replyLists: (Raw | Error)[][],
): Promise<Map<Layout, number>> {
  const [found, ended] = [new Set<Layout>(), new Map<Layout, number>()];
  for (const [at, { call }] of steps.entries()) {
    if (!call || ended.has(call.layout)) continue;
    if (replyLists[at]!.some((reply) => isReplyError(reply, RELOAD))) {
      ended.set(call.layout, found.has(call.layout) ? at : 0);
    } else if (call.fields.length === 0 && replyLists[at]!.length > 0) found.add(call.layout);
  }
  await fanOutOver([...ended.keys()], async (layout) => {
    const now = await reloadLayout(layout.key.connection, layout.key.name);
    const ids = generationsInUse(layout.manifest).map(({ id }) => id);
    if (generationsInUse(now.manifest).some(({ id }) => ids.includes(id))) ended.delete(layout);
  });
  return ended;
}
