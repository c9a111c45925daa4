import { EventEmitter } from 'node:events';
import { ORIGINAL_CLIENT } from '../../redis/client';
import { isClosing } from './earlier-calls';
import type { AnyClient, Method } from './internals';

/** Gives the method that a stand-in has in place of the original's. `name` is in lower case, since most methods have two spellings, such as `quit` and `QUIT`. */
export type Adapting<Client> = (name: string, method: Method, standIn: Client) => Method;

/** Methods that give another view of the same client. */
const MAKES_A_VIEW = new Set([
  'withCommandOptions',
  'withTypeMapping',
  'withAbortSignal',
  'asap',
  '_masterOnly',
]);

const CLASSES = new Set(['constructor', 'Multi']);

/**
 * Whether a member holds the commands of a module or of a function library, as `client.json` does. Those commands send
 * through the member's `_self`.
 */
function isNamespace(name: string, member: unknown): member is object {
  return typeof member === 'object' && member !== null && name !== '_self' && Object.hasOwn(member, '_self');
}

/**
 * A stand-in that reads as `original` does, but has adapted methods. The views that it makes, as by `withTypeMapping`,
 * are stand-ins too. `adapterFor` is called for the original and for each view.
 */
export function proxyOf<Client extends AnyClient>(
  original: Client,
  adapterFor: (view: Client) => Adapting<Client>,
): Client {
  const adapt = adapterFor(original);
  const adapted = new Map<string, { readonly member: unknown; readonly inItsPlace: unknown }>();

  const inPlaceOfMethod = (name: string, method: Method): Method => {
    if (MAKES_A_VIEW.has(name)) {
      return (...args) => proxyOf(method.apply(original, args) as Client, adapterFor);
    }
    if (!(name in EventEmitter.prototype)) return adapt(name.toLowerCase(), method, standIn);
    return (...args) => {
      const result = method.apply(original, args);
      return result === original ? standIn : result;
    };
  };

  const inPlaceOf = (name: string, member: unknown): unknown =>
    typeof member === 'function'
      ? inPlaceOfMethod(name, member as Method)
      : Object.create(member as object, { _self: { value: standIn } });

  // The Proxy has a target of its own, so that setting a member on the stand-in does not change the original.
  const standIn: Client = new Proxy(Object.create(original) as Client, {
    get(target, name) {
      if (name === ORIGINAL_CLIENT) return original;
      if (name === 'isOpen' && isClosing(original)) return false;
      const member: unknown = Reflect.get(target, name, original);
      if (typeof name !== 'string') return member;
      const needsAdapting = typeof member === 'function' ? !CLASSES.has(name) : isNamespace(name, member);
      if (!needsAdapting || Object.hasOwn(target, name)) return member;
      let known = adapted.get(name);
      if (known?.member !== member) {
        known = { member, inItsPlace: inPlaceOf(name, member) };
        adapted.set(name, known);
      }
      return known!.inItsPlace;
    },
  });
  return standIn;
}
