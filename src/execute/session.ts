import type { Caller } from '../commands/command';
import { type Bytes, toBytes } from '../redis/bytes';
import type { CommandWords, Relay, Request } from '../redis/transport';
import type { GuardRights } from './guard-rights';
import type { Scope } from './scope';
import type { Watches } from './watches';

/** How a front end handles the commands with no key that it does not want sent as they are. */
export interface FrontEnd {
  objectionTo(command: CommandWords): Error | undefined;
  /** Whether `run` sends it, outside a transaction. */
  runs(command: CommandWords): boolean;
  run<Raw>(session: Session<Raw>, request: Request<Raw>): Promise<Raw>;
}

/** What the calls of one drop-in client, or of one client of the proxy, share. */
export interface Session<Raw> {
  readonly relay: Relay<Raw>;
  readonly caller: Caller;
  readonly scope: Scope;
  readonly watches: Watches;
  readonly guardRights: GuardRights;
  readonly frontEnd: FrontEnd | undefined;
}

export function argumentsOf({ args }: CommandWords): Bytes[] {
  return args.map(toBytes);
}

/** A reply such as OK. */
export function statusReply<Raw>({ relay }: Session<Raw>, text: string): Raw {
  return relay.replies.encode(text as Bytes, 'status');
}
