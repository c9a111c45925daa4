/** What Redis answers to a command whose keys do not share a slot. */
export const IN_SEVERAL_SLOTS = "CROSSSLOT Keys in request don't hash to the same slot";

export interface Redirect {
  readonly slot: number;
  readonly address: string;
  /** The slot is only on its way there, so the command needs an ASKING before it. */
  readonly isAsk: boolean;
}

/** Undefined unless the reply is a cluster's MOVED or ASK. */
export function redirectIn(reply: unknown): Redirect | undefined {
  if (!(reply instanceof Error)) return undefined;
  const [, kind, slot, address] = /^(MOVED|ASK) (\d+) (\S+)$/.exec(reply.message) ?? [];
  return kind ? { slot: Number(slot), address: address!, isAsk: kind === 'ASK' } : undefined;
}

/**
 * The index of the MULTI among commands that are sent together, or the number of commands if none is a MULTI.
 *
 * After an ASK redirect, each command up to this index needs its own ASKING. The commands after a MULTI need none,
 * since the ASKING before the MULTI covers the whole transaction.
 */
export function indexOfMulti(commands: readonly { readonly name: string }[]): number {
  const multiAt = commands.findIndex(({ name }) => name === 'MULTI');
  return multiAt < 0 ? commands.length : multiAt;
}
