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
 * Where the MULTI is among commands that are sent together, or their count if they have none. After an ASK, it and each
 * command before it need an ASKING. That of the MULTI holds for all that is inside.
 */
export function indexOfMulti(commands: readonly { readonly name: string }[]): number {
  const multiAt = commands.findIndex(({ name }) => name === 'MULTI');
  return multiAt < 0 ? commands.length : multiAt;
}
