import { isIP } from 'node:net';
import { checkServerIdentity, type ConnectionOptions } from 'node:tls';

/**
 * TLS options for a connection to `host`, which also accept a certificate for any of `names`. A cluster may have one
 * certificate for the name that the user gave, or one for each node's own name.
 */
export function tlsFor(host: string, names: () => string[]): ConnectionOptions {
  return {
    servername: isIP(host) ? undefined : host,
    checkServerIdentity: (asked, certificate) =>
      names().some((name) => !checkServerIdentity(name, certificate))
        ? undefined
        : checkServerIdentity(asked, certificate),
  };
}
