import type { Caller } from '../commands/command';
import { type Bytes, toBytes } from '../redis/bytes';
import type { CommandWords, Relay } from '../redis/transport';
import type { GuardRights } from './guard-rights';
import type { Scope } from './scope';
import type { Watches } from './watches';

/** What the calls of one drop-in client, or of one client of the proxy, share. */
export interface Session<Raw> {
  readonly relay: Relay<Raw>;
  readonly caller: Caller;
  readonly scope: Scope;
  readonly watches: Watches;
  readonly guardRights: GuardRights;
}

export function argumentsOf({ args }: CommandWords): Bytes[] {
  return args.map(toBytes);
}

/** A reply such as OK. */
export function statusReply<Raw>({ relay }: Session<Raw>, text: string): Raw {
  return relay.replies.encode(text as Bytes, 'status');
}
