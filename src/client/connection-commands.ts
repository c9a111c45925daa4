import { Login } from '../adapters/sockets/login';
import type { FrontEnd, Session } from '../execute/session';
import { optionAt, trackingSwitchIn } from '../redis/command-options';
import { CommandError } from '../redis/failures';
import type { CommandWords, Credentials, Request } from '../redis/transport';

const LOGGED_OUT = new Login();

class TrackingRefused extends CommandError {
  readonly code = 'UNSUPPORTED';

  constructor() {
    super(
      'ERR CLIENT TRACKING cannot be turned on through withSharding, since Redis would not report a change of a sharded key. ' +
        'Track other keys on a client that is not wrapped, or connect through `keyshard proxy`.',
    );
  }
}

function loginAfter(command: CommandWords): Credentials | undefined {
  const words = LOGGED_OUT.after(command, LOGGED_OUT).credentials.map(String);
  return words.length > 0 ? { username: words.at(-2), password: words.at(-1)! } : undefined;
}

/** What `withSharding` has to do about commands that change the application's connection. */
export const CONNECTION_COMMANDS: FrontEnd = {
  objectionTo(command: CommandWords): Error | undefined {
    return trackingSwitchIn(command) === 'ON' ? new TrackingRefused() : undefined;
  },

  runs({ name, args }: CommandWords): boolean {
    if (name === 'HELLO') return args.some((_, at) => optionAt(args, at) === 'AUTH');
    return name === 'AUTH' || name === 'RESET';
  },

  /**
   * Sends the command, and records the login that it leaves in force. keyshard's further connections need that login,
   * and a Redis client does not remember one that was sent as a command.
   */
  async run<Raw>({ caller: { connection } }: Session<Raw>, request: Request<Raw>): Promise<Raw> {
    const reply = await request.send();
    // On a cluster the command has reached only one node.
    if (!connection.isCluster) connection.login = loginAfter(request);
    return reply;
  },
};
