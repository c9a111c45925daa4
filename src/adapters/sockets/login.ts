import { optionAt } from '../../redis/command-options';
import type { CommandWords } from '../../redis/transport';
import { encodeRequest } from './resp';

const CHANGES_THE_LOGIN = new Set(['AUTH', 'HELLO', 'RESET', 'SELECT']);

/** Who a client is logged in as, with its protocol and its database. Each of its connections is brought to the same. */
export class Login {
  private knownIdentity: string | undefined;

  constructor(
    /** The arguments of the client's AUTH. */
    readonly credentials: readonly Buffer[] = [],
    readonly protocol = 2,
    readonly database = 0,
  ) {}

  static isChangedBy(name: string): boolean {
    return CHANGES_THE_LOGIN.has(name);
  }

  /** Whether the client has neither given credentials nor switched to RESP3. */
  get isUntouched(): boolean {
    return this.credentials.length === 0 && this.protocol === 2;
  }

  /** The commands that give a new connection this login. */
  get greeting(): Buffer[] {
    const commands: Buffer[] = [];
    if (this.credentials.length > 0) commands.push(encodeRequest(['AUTH', ...this.credentials]));
    if (this.protocol === 3) commands.push(encodeRequest(['HELLO', 3]));
    if (this.database > 0) commands.push(encodeRequest(['SELECT', this.database]));
    return commands;
  }

  /** A text that is equal for clients that have the same credentials and the same database. */
  get identity(): string {
    this.knownIdentity ??= `${this.database} ${encodeRequest(this.credentials).toString('latin1')}`;
    return this.knownIdentity;
  }

  /**
   * The login after a command that the server has accepted. It is this same object if the command does not concern the
   * login. RESET goes back to `atStart`.
   */
  after({ name, args }: CommandWords, atStart: Login): Login {
    const { credentials, protocol, database } = this;
    switch (name) {
      case 'AUTH':
        return new Login(copiesOf(args), protocol, database);
      case 'HELLO':
        return args.length === 0
          ? this
          : new Login(credentialsInHello(args) ?? credentials, Number(args[0]), database);
      case 'RESET':
        return atStart;
      case 'SELECT':
        return new Login(credentials, protocol, Number(args[0]));
      default:
        return this;
    }
  }
}

/**
 * Copies words that are to be kept. Each is a slice of the client's input, and would keep a whole chunk of it alive.
 */
function copiesOf(words: CommandWords['args']): Buffer[] {
  return words.map((word) => Buffer.from(word));
}

/** The name that a HELLO gives its connection. */
export function nameInHello(args: CommandWords['args']): Buffer | undefined {
  const at = optionAt(args, 1) === 'AUTH' ? 4 : 1;
  return optionAt(args, at) === 'SETNAME' ? Buffer.from(args[at + 1]!) : undefined;
}

/** HELLO protocol [AUTH user password] [SETNAME name] */
function credentialsInHello(args: CommandWords['args']): Buffer[] | undefined {
  let credentials: Buffer[] | undefined;
  for (let at = 1; at < args.length; at += 2) {
    if (optionAt(args, at) !== 'AUTH') continue;
    credentials = copiesOf(args.slice(at + 1, at + 3));
    at += 1;
  }
  return credentials;
}
