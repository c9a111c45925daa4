import { FENCE } from '../layout/kinds';
import type { Generation } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { GONE } from '../protocol/gates';
import { staleLayout } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import { isReplyError } from '../redis/failures';

// No fence survives a flush, and a raw DEL leaves none. So calls also check that their key is still there.

/** It covers the manifest's stamp, or in format 1 its revision. */
const FENCE_START = 64;

/** `changed` is the same key in a later layout, or another key. */
export type Verdict = 'current' | 'changed' | 'gone';

export interface Check {
  /** Set by the time that `request` resolves. */
  verdict: Verdict | undefined;
  failure?: Error;
  readonly request: Promise<unknown>;
  readonly tick: number;
}

export function fenceStartOf({ stored }: Layout): Bytes {
  return `${FENCE} ${stored}`.slice(0, FENCE_START) as Bytes;
}

function verdictOfGate(mark: Bytes | null): Verdict {
  if (mark === null) return 'changed';
  return mark.startsWith(GONE) ? 'gone' : 'current';
}

/** Sends one check for all the calls of a tick, ahead of the first. */
export class TickChecks {
  private readonly fenceStart: Bytes;
  private ofTheKey: Check | undefined;
  private readonly ofGates: Check[] = [];

  constructor(private readonly layout: Layout) {
    this.fenceStart = fenceStartOf(layout);
  }

  ofKey(): Check {
    if (this.isUnsent(this.ofTheKey)) return this.ofTheKey;
    const { connection, name, names } = this.layout.key;
    const request = connection.send<Bytes>(names.slot, 'GETRANGE', [name, 0, FENCE_START - 1]);
    return (this.ofTheKey = this.checkOf(request, (start) =>
      start === this.fenceStart ? 'current' : start.startsWith(FENCE) ? 'changed' : 'gone',
    ));
  }

  /** On a cluster, a check of the key itself would bring all the traffic back to its node. */
  ofShard(home: Generation, shard: number): Check {
    const { key } = this.layout;
    if (!key.connection.isCluster) return this.ofKey();
    const check = this.ofGates[shard];
    if (this.isUnsent(check)) return check;
    const { slot, gate } = key.names.shardKeys(home, shard);
    const request = key.connection.send<[Bytes | null]>(slot, 'HMGET', [gate, 'deadline' as Bytes]);
    return (this.ofGates[shard] = this.checkOf(request, ([mark]) => verdictOfGate(mark)));
  }

  private isUnsent(check: Check | undefined): check is Check {
    return (
      check !== undefined && check.verdict === undefined && check.tick === this.layout.key.connection.ticks
    );
  }

  private checkOf<Reply>(request: Promise<Reply>, judge: (reply: Reply) => Verdict): Check {
    const check: Check = {
      verdict: undefined,
      tick: this.layout.key.connection.ticks,
      request: request.then(
        (reply) => {
          check.verdict = judge(reply);
        },
        (error: Error) => {
          check.verdict = isReplyError(error, 'WRONGTYPE') ? 'gone' : 'changed';
          if (!isReplyError(error, 'WRONGTYPE')) check.failure = error;
        },
      ),
    };
    return check;
  }
}

/** Throws a refusal unless the check found the layout current. */
export function assertPassed({ verdict, failure }: Check): void {
  if (verdict !== 'current') throw failure ?? staleLayout();
}

export async function assertCurrent(layout: Layout): Promise<void> {
  const check = new TickChecks(layout).ofKey();
  await check.request;
  assertPassed(check);
}
